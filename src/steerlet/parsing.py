"""The parser of flags and settings, whose mistakes are told in a line or two."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, NoReturn, get_args

from docstring_parser import parse
from jsonargparse import ArgumentParser

from steerlet.errors import UserError

#: The lines of jsonargparse's errors that are about its own workings
_NOISE = ("Errors:", "Subtypes:", "Given value type")


def _in_one_line(message: str) -> str:
    """An error of jsonargparse, without its lists of what it tried."""
    first, *rest = message.strip().splitlines()
    lines = [first, *(line.strip(" -") for line in rest)]
    text = " ".join(line for line in lines if not line.startswith(_NOISE))
    choices = re.search(r'key "([\w.]+)".*?Literal\[(.*?)\]', text)
    if choices:
        text = f"--{choices[1]} must be one of {choices[2]}"
    return text[:400].rstrip(".")


def _help_by_field(kind: type) -> dict[str, str | None]:
    """What the docstrings of a dataclass and its bases say of each field."""
    descriptions = {}
    for base in kind.__mro__:
        for parameter in parse(base.__doc__ or "").params:
            descriptions[parameter.arg_name] = parameter.description
    return descriptions


class Parser(ArgumentParser):
    """A parser for which a mistake is a UserError of a line or two, and not a page of usage."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        suggestions = "".join(self._suggestions(message))
        raise UserError(f"{_in_one_line(message)}.{suggestions} See `{self.prog} --help`.")

    def add_options(self, kind: type) -> None:
        """Add a flag for each field of a dataclass. jsonargparse makes most, but would read a text as YAML."""
        own_flags: dict[str, dict[str, Any]] = {}
        for field in fields(kind):
            if field.default is False:  # A switch
                own_flags[field.name] = {"action": "store_true"}
            elif field.type == str | None:  # A text, taken as it is written
                own_flags[field.name] = {"action": "store"}
            elif Sequence[str] in get_args(field.type):  # Texts, each after the flag
                own_flags[field.name] = {"action": "append", "metavar": "TEXT"}
            elif field.type == bool | None:  # A switch that can also be turned off
                own_flags[field.name] = {"type": bool, "nargs": "?", "const": True}
        self.add_class_arguments(kind, skip=set(own_flags), as_group=False)
        descriptions = _help_by_field(kind)
        for name, settings in own_flags.items():
            self.add_argument(f"--{name}", help=descriptions[name], **settings)

    def _suggestions(self, message: str) -> Iterator[str]:
        """What the user may have meant, where an error is about unknown arguments."""
        if "nrecognized" not in message:  # argparse and jsonargparse spell it with and without a capital.
            return
        known = list(self._option_string_actions)
        if "--" not in message and "--prompt" in known:
            yield " Give a text with --prompt."
        for word in message.split():
            if word.startswith("--"):
                yield _suggestion(word.partition("=")[0], known)


def _suggestion(flag: str, known: list[str]) -> str:
    """What to give in place of an unknown flag. It is empty if nothing is close."""
    if flag == "--data.source":
        return " Give the source by itself, with no flag."
    if flag == "--resample" and "--block_tokens" in known:
        return " To measure resampling in blocks, give --block_tokens."
    last_name = flag.lstrip("-").rpartition(".")[2]
    close = [name for name in known if name.endswith(f".{last_name}")]  # The same name in another group
    if not close:
        close = difflib.get_close_matches(flag, known, cutoff=0.75)
    if not close:
        return ""
    return f" Did you mean {close[0]}?"


def new_parser(command: str, description: str | None, **options: Any) -> Parser:
    # An abbreviation that works today would break when a flag is added.
    return Parser(prog=f"steerlet {command}", description=description, allow_abbrev=False, **options)
