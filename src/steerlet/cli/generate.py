"""Continue prompts, plainly or with guides."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace

from steerlet.cli.flags import add_model_flags
from steerlet.cli.generation_flags import add_generation_flags, generation_arguments
from steerlet.cli.jobs import Job
from steerlet.console import notice, printable
from steerlet.data.messages import Chat, awaits_reply
from steerlet.data.prompts import read_prompts
from steerlet.errors import UserError
from steerlet.parsing import new_parser
from steerlet.storage import local_path

if TYPE_CHECKING:  # These import torch, which waits until the flags have been checked.
    from steerlet.generation.generator import Generator
    from steerlet.generation.prompts import Prompt
    from steerlet.generation.sample import Sample
    from steerlet.generation.streaming import Piece


def _print_piece(piece: "Piece") -> None:
    is_last = piece.sample is not None
    print(printable(piece.text), end="\n" if is_last else "", flush=True)


def _print_as_written(generator: "Generator", prompt: "Prompt", opening: str) -> None:
    """Print one sample while it is written, after the `opening`."""
    from steerlet.generation.streaming import Streamer, generate_streamed

    generator.progress = False
    print(printable(opening), end="", flush=True)
    streamer = Streamer(generator, _print_piece)
    (prompt,) = generator.with_params([prompt])
    generate_streamed(generator, [streamer.subscribed(prompt)], [streamer])


def _print_text(text: str, number: int) -> None:
    """Print an output, with a rule before all but the first."""
    rule = "\n---\n" if number else ""
    print(rule + printable(text), flush=True)


def _shown_text(sample: "Sample", is_chat: bool) -> str:
    """A reply by itself, a plan's whole document, or else a prompt with its continuation."""
    if is_chat:
        return sample.text
    return getattr(sample, "document", None) or sample.prompt + sample.text


def _write_samples(flags: Namespace, keywords: dict[str, Any], texts: list[Any], job: Job) -> None:
    from steerlet import api

    generator = api.generator(**keywords)
    job.begin(generator.fingerprints())
    prompts = generator.prompts(texts[job.rows.start : job.rows.stop], job.rows.start)
    is_chat = prompts[0].is_chat
    is_watched = sys.stdout.isatty() and not (flags.out or flags.json or generator.options.seed is None)
    if is_watched and len(texts) == flags.samples == 1 and generator.streams:
        _print_as_written(generator, prompts[0], "" if is_chat else texts[0])
        return

    for number, sample in enumerate(generator.generate_encoded(prompts, job.rows.start)):
        if flags.out:
            job.add(sample.as_row())
        elif flags.json:
            print(json.dumps(sample.as_row()), flush=True)
        else:
            if number == 0 and sample.seed is not None:
                notice(f"The seed is {sample.seed}.")
            _print_text(_shown_text(sample, is_chat), number)
    if flags.out:
        notice(f"The samples are in {flags.out}.")


def _write_stories(flags: Namespace, keywords: dict[str, Any], sentences: list[str]) -> None:
    from steerlet import api

    del keywords["sentences"]  # That is a plan's setting, and the name of `fill`'s first argument.
    for number, story in enumerate(api.fill(sentences, **keywords)):
        if flags.json:
            print(json.dumps(asdict(story)), flush=True)
        else:
            _print_text(story.text, number)


def _check_inputs(flags: Namespace) -> None:
    inputs = [value for value in (flags.prompt, flags.prompts, flags.skeleton) if value is not None]
    may_have_a_plan = flags.plan or flags.guide
    if len(inputs) > 1 or not (inputs or may_have_a_plan):
        raise UserError("give one of --prompt TEXT, --prompts FILE and --skeleton FILE.")
    if flags.skeleton is not None and (flags.out or flags.shard != "1/1"):
        raise UserError("a skeleton is one piece of work, so it takes no --out or --shard.")


def _prompts_in(path: Path) -> list[Any]:
    """A file's prompts. One of finished conversations may have been given by mistake, so continuing them is told."""
    prompts = read_prompts(path, takes_conversations=True, may_continue=True)
    begun = [prompt for prompt in prompts if isinstance(prompt, Chat) and not awaits_reply(prompt.turns)]
    if begun:
        notice(f"{path}: the assistant's last message is continued in {len(begun):,} of {len(prompts):,} prompts.")
    return prompts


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
    _check_inputs(flags)
    keywords = {**arguments, "device": flags.device, "trust_remote_code": flags.trust_remote_code}
    if flags.skeleton is not None:
        _write_stories(flags, keywords, read_prompts(Path(flags.skeleton).expanduser(), takes_conversations=False))
        return

    texts: list[Any] = [flags.prompt or ""]
    if flags.prompts is not None:
        texts = _prompts_in(Path(flags.prompts).expanduser())
    out = local_path(flags.out, "--out") if flags.out else None
    with Job(texts, arguments, flags.shard, out) as job:
        if job.rows:
            _write_samples(flags, keywords, texts, job)
        else:
            notice("No prompt is left to write.")
