"""The parser of flags and settings, whose mistakes are told in a line or two."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, NoReturn, get_args

from docstring_parser import parse
from jsonargparse import ArgumentParser

from steerlet.errors import UserError


class Parser(ArgumentParser):
    """A mistake is a UserError of a line or two, not a page of usage."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        lines = [line.strip(" -") if i else line for i, line in enumerate(message.strip().splitlines())]
        told = " ".join(line for line in lines if not line.startswith(("Errors:", "Subtypes:", "Given value type")))
        if choices := re.search(r'key "([\w.]+)".*?Literal\[(.*?)\]', told):
            told = f"--{choices[1]} must be one of {choices[2]}"
        raise UserError(f"{told[:400].rstrip('.')}.{''.join(self._suggestions(message))} See `{self.prog} --help`.")

    def add_options(self, kind: type) -> None:
        """A flag for each field of a dataclass. One that is off is a switch, and text is taken as it is written."""
        docs = {one.arg_name: one.description for base in kind.__mro__ for one in parse(base.__doc__ or "").params}
        raw = {one.name: one.default for one in fields(kind) if one.default is False or one.type == str | None}
        several = [one.name for one in fields(kind) if Sequence[str] in get_args(one.type)]
        undecided = [one.name for one in fields(kind) if one.type == bool | None]
        self.add_class_arguments(kind, skip={*raw, *several, *undecided}, as_group=False)
        for name in undecided:
            self.add_argument(f"--{name}", type=bool, nargs="?", const=True, help=docs[name])
        for name in several:
            self.add_argument(f"--{name}", action="append", metavar="TEXT", help=docs[name])
        for name, default in raw.items():
            self.add_argument(f"--{name}", action="store" if default is None else "store_true", help=docs[name])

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
