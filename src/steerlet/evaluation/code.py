"""Code within a reply: finding it, and parsing it. It is never run."""

import ast
import json
import re
import warnings
from typing import Any

_FENCED = re.compile(r"^[ \t]*```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL | re.MULTILINE)


def code_blocks(reply: str) -> list[str]:
    """What its Markdown fences hold, or else all of it."""
    return _FENCED.findall(reply) or [reply]


def _refuse_constant(name: str) -> None:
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
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as for an unknown escape in a string
            return ast.parse(text.strip())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def is_python(text: str) -> bool:
    """A word or a number alone, as in "Sure", is valid Python, and does not count."""
    tree = python_tree(text)
    if tree is None:
        return False
    for statement in tree.body:
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Name | ast.Constant)):
            return True
    return False


def first_function(reply: str, name: str) -> ast.FunctionDef | None:
    """The first function of that name, with the indented lines below it, if those parse."""
    found = re.search(rf"^def {name}\(.*(?:\n(?:[ \t].*)?$)*", reply.strip().replace("```", "\n```"), re.MULTILINE)
    tree = python_tree(found[0]) if found else None
    if tree is None or not isinstance(tree.body[0], ast.FunctionDef):
        return None
    return tree.body[0]
