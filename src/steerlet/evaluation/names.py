"""What a report calls the things that it compares. It may be handed to others, so no name holds a path or a prompt."""

import shlex
from collections.abc import Iterable

from steerlet.locations import without_path

# A slash in the value of one of these is part of a sentence.
_TEXT_FLAGS = ("stop", "last", "chat_template_kwargs")


def numbered_apart(names: Iterable[str]) -> list[str]:
    """The names, with "(2)" and so on after repeats. Two paths may end alike, and each must keep its own row."""
    distinct: list[str] = []
    for name in names:
        numbered = name
        count = 1
        while numbered in distinct:
            count += 1
            numbered = f"{name} ({count})"
        distinct.append(numbered)
    return distinct


def _shown(flag: str, value: str) -> str:
    """A flag's value as a report may show it."""
    if flag == "system" and value:
        return "prompt"
    shown = value if flag in _TEXT_FLAGS else without_path(value)
    return shlex.quote(shown) if " " in shown else shown


def name_of_flags(words: list[str]) -> str:
    """An arm's name, from its command line: ["--guide", "/runs/tone:2"] is "guide tone:2"."""
    shown = []
    flag = ""
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.removeprefix("--").partition("=")
            shown.append(flag + equals + _shown(flag, value))
        else:
            shown.append(_shown(flag, word))
    return " ".join(shown)
