"""Continue prompts, plainly or with guides."""

import json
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


def command(args: list[str]) -> None:
    parser = new_parser("generate", __doc__)
    parser.add_argument("--prompt", help="The text to continue. A plan needs none.")
    parser.add_argument("--prompts", metavar="FILE", help="One prompt a line, or JSONL with a prompt or text column.")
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
    texts = [flags.prompt or ""] if file is None else read_prompts(Path(file).expanduser())
    loading = {"device": flags.device, "trust_remote_code": flags.trust_remote_code}

    with Job(texts, arguments, flags.shard, flags.out and local_path(flags.out, "--out")) as job:
        if not job.rows:
            return notice("No prompt is left to write.")

        from steerlet import api

        outputs: Any
        if flags.skeleton is None:
            generator = api.generator(**arguments, **loading)
            job.begin(generator.fingerprints())
            outputs = generator.follow(
                generator.prompts(texts[job.rows.start : job.rows.stop], job.rows.start), job.rows.start
            )
        else:
            outputs = api.fill(texts, **{k: value for k, value in arguments.items() if k != "sentences"}, **loading)
        for number, output in enumerate(outputs):
            row = asdict(output) | ({"ruled_out": True} if getattr(output, "ruled_out", False) else {})
            if flags.out:
                job.add(row)
            elif flags.json:
                print(json.dumps(row), flush=True)
            else:
                text = getattr(output, "document", None) or getattr(output, "prompt", "") + output.text
                print(("\n---\n" if number else "") + printable(output.text if flags.chat else text), flush=True)
        if flags.out:
            notice(f"The samples are in {flags.out}.")
