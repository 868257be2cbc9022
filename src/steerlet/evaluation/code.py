"""Code within a reply: finding it, and parsing it. It is never run."""

import ast
import json
import re
import warnings
from typing import Any

_FENCED = re.compile(r"^[ \t]*```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL | re.MULTILINE)


def code_blocks(reply: str) -> list[str]:
    """What a reply's Markdown fences hold, or else all of the reply."""
    blocks = _FENCED.findall(reply)
    if not blocks:
        return [reply]
    return blocks


def _refuse_constant(name: str) -> None:
    """Refuse NaN and Infinity, which Python's parser would accept."""
    raise ValueError(f"{name} is no JSON")


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return False
    return True


def first_json_object(reply: str) -> Any:
    """The value that begins at the first brace, or None if that is no JSON."""
    try:
        return json.JSONDecoder().raw_decode(reply, reply.index("{"))[0]
    except (ValueError, RecursionError):
        return None


def python_tree(text: str) -> ast.Module | None:
    """The text's syntax tree, or None if it is no Python."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as for an unknown escape in a string
            return ast.parse(text.strip())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def is_python(text: str) -> bool:
    """Whether the text is Python code. A word or a number alone, as in "Sure", parses, and does not count."""
    tree = python_tree(text)
    if tree is None:
        return False
    for statement in tree.body:
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Name | ast.Constant)):
            return True
    return False


def first_function(reply: str, name: str) -> ast.FunctionDef | None:
    """The first function of that name, with the indented lines below it, if those parse."""
    text = reply.strip().replace("```", "\n```")  # A fence at the end of a line is no part of that line.
    # The line with `def`, and then all lines that are indented or empty
    definition = re.search(rf"^def {name}\(.*(?:\n(?:[ \t].*)?$)*", text, re.MULTILINE)
    if definition is None:
        return None
    tree = python_tree(definition[0])
    if tree is None or not isinstance(tree.body[0], ast.FunctionDef):
        return None
    return tree.body[0]
