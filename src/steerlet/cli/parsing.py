"""What the commands' parsers share."""

import difflib
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from jsonargparse import ArgumentParser, Namespace

from steerlet.console import notice
from steerlet.data.corpus import Corpus
from steerlet.data.settings import SPLITS, ReadSettings, Split
from steerlet.data.shards import Shard
from steerlet.errors import UserError

DEVICE_HELP = "Where models run. By default, a CUDA GPU if there is one. `auto` spreads an LM over all of them."


class Parser(ArgumentParser):
    """A mistake is a UserError of a line or two, not a page of usage."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        lines = [line.strip(" -") if i else line for i, line in enumerate(message.strip().splitlines())]
        told = " ".join(line for line in lines if not line.startswith(("Errors:", "Subtypes:", "Given value type")))
        if choices := re.search(r'key "([\w.]+)".*?Literal\[(.*?)\]', told):
            told = f"--{choices[1]} must be one of {choices[2]}"
        raise UserError(f"{told[:400].rstrip('.')}.{''.join(self._suggestions(message))} See `{self.prog} --help`.")

    def _suggestions(self, message: str) -> Iterator[str]:
        known = list(self._option_string_actions)
        if "nrecognized" in message:
            if "--" not in message and "--prompt" in known:
                yield " Give a text with --prompt."
            for flag in (word.partition("=")[0] for word in message.split() if word.startswith("--")):
                if flag == "--data.source":
                    yield " Give the source by itself, with no flag."
                    continue
                if flag == "--resample" and "--block_tokens" in known:
                    yield " To measure resampling in blocks, give --block_tokens."
                    continue
                close = [name for name in known if name.endswith(f".{flag.lstrip('-').rpartition('.')[2]}")]
                for name in (close or difflib.get_close_matches(flag, known, cutoff=0.75))[:1]:
                    yield f" Did you mean {name}?"


def new_parser(command: str, description: str | None, **options: Any) -> Parser:
    # An abbreviation that works today would break when a flag is added.
    return Parser(prog=f"steerlet {command}", description=description, allow_abbrev=False, **options)


def add_model_flags(parser: Parser) -> None:
    parser.add_argument("--device", type=str, help=DEVICE_HELP)
    parser.add_argument("--trust_remote_code", action="store_true", help="Let code that comes with a model run.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object a line.")


def add_source_flags(parser: Parser) -> None:
    parser.add_argument("source", help="A file, a glob, a folder or a Hub dataset.")
    parser.add_argument("--split", choices=SPLITS, help="Read only this one of the source's own splits.")
    parser.add_class_arguments(ReadSettings, "data")


def open_source(flags: Namespace, keep_empty: bool = False) -> tuple[Corpus, dict[Split, list[Shard]]]:
    corpus = Corpus(flags.source, ReadSettings(**flags.data.as_dict()))
    if flags.split and flags.split not in corpus.splits:
        raise UserError(f"{corpus.name} gives no {flags.split} split; it has {', '.join(corpus.splits)}.")
    corpus.check(keep_empty)
    for note in corpus.notes:
        notice(note)
    return corpus, {split: shards for split, shards in corpus.splits.items() if flags.split in (None, split)}
