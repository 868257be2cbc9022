"""What of a document is someone's prose."""

import re

_FRONT_MATTER_OR_CODE = re.compile(r"\A---\n.*?\n---\s*\n|^```.*?^```[ \t]*$", re.S | re.M)


def prose_of(text: str) -> tuple[str, int]:
    """The text without its front matter and its fenced code, and how many such blocks it had."""
    text, blocks = _FRONT_MATTER_OR_CODE.subn("", text.replace("\r\n", "\n"))
    return text.strip(), blocks
