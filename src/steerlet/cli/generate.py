"""Continue prompts, plainly or with guides."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from steerlet.cli.flags import add_model_flags
from steerlet.cli.generation_flags import add_generation_flags, generation_arguments
from steerlet.cli.jobs import Job
from steerlet.console import notice, printable
from steerlet.data.prompts import read_prompts
from steerlet.errors import UserError
from steerlet.parsing import new_parser
from steerlet.storage import local_path


def _print_as_written(generator: Any, prompts: list[Any], opening: str) -> None:
    from steerlet.generation.streaming import Streamer, generate_streamed

    generator.progress = False
    print(printable(opening), end="", flush=True)
    streamer = Streamer(generator, lambda x: print(printable(x.text), end="\n" if x.sample else "", flush=True))
    generate_streamed(generator, list(map(streamer.subscribed, generator.with_params(prompts))), [streamer])


def command(args: list[str]) -> None:
    parser = new_parser("generate", __doc__)
    parser.add_argument("--prompt", help="The text to continue. A plan needs none.")
    parser.add_argument("--prompts", metavar="FILE", help="One prompt a line, or rows of prompt, text or messages.")
    parser.add_argument("--skeleton", metavar="FILE", help="Fixed sentences, one a line. Text is written between them.")
    parser.add_argument("--out", metavar="FILE", help="Write JSONL here. The same command goes on where it stopped.")
    parser.add_argument("--shard", metavar="I/N", default="1/1", help="Take the Ith of N runs of the prompts.")
    add_generation_flags(parser)
    add_model_flags(parser)
    flags = parser.parse_args(args)
    arguments = generation_arguments(flags)
    given = 3 - [flags.prompt, flags.prompts, flags.skeleton].count(None)
    if given > 1 or not (given or flags.plan or flags.guide):
        raise UserError("give one of --prompt TEXT, --prompts FILE and --skeleton FILE.")
    if flags.skeleton is not None and (flags.out or flags.shard != "1/1"):
        raise UserError("a skeleton is one piece of work, so it takes no --out or --shard.")
    file = flags.skeleton if flags.prompts is None else flags.prompts
    texts: list[Any] = [flags.prompt or ""]
    if file is not None:
        texts = read_prompts(Path(file).expanduser(), takes_conversations=flags.skeleton is None)
    loading = {"device": flags.device, "trust_remote_code": flags.trust_remote_code}

    with Job(texts, arguments, flags.shard, flags.out and local_path(flags.out, "--out")) as job:
        if not job.rows:
            return notice("No prompt is left to write.")

        from steerlet import api

        outputs: Any
        is_chat = False
        if flags.skeleton is None:
            generator = api.generator(**arguments, **loading)
            job.begin(generator.fingerprints())
            prompts = generator.prompts(texts[job.rows.start : job.rows.stop], job.rows.start)
            is_chat = prompts[0].is_chat
            is_watched = sys.stdout.isatty() and not (flags.out or flags.json or generator.options.seed is None)
            if is_watched and len(texts) == flags.samples == 1 and generator.streams:
                return _print_as_written(generator, prompts, "" if is_chat else texts[0])
            outputs = generator.generate_encoded(prompts, job.rows.start)
        else:
            outputs = api.fill(texts, **{k: value for k, value in arguments.items() if k != "sentences"}, **loading)
        for number, output in enumerate(outputs):
            row = output.as_row() if flags.skeleton is None else asdict(output)
            if flags.out:
                job.add(row)
            elif flags.json:
                print(json.dumps(row), flush=True)
            else:
                if "seed" in row and not number:
                    notice(f"The seed is {row['seed']}.")
                text = getattr(output, "document", None) or getattr(output, "prompt", "") + output.text
                print(("\n---\n" if number else "") + printable(output.text if is_chat else text), flush=True)
        if flags.out:
            notice(f"The samples are in {flags.out}.")
