"""A fingerprint of a user's own code, so that a run or a job does not go on under a changed function."""

import ast
import functools
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

from steerlet.imports import source_of
from steerlet.keys import digest

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _is_installed(thing: Any) -> bool:
    """Whether it is a library's, and so is known by its name alone."""
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(getattr(thing, "__module__", None) or "")
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None) or ""
    return name.partition(".")[0] in ("steerlet", *sys.builtin_module_names) or file.startswith(_INSTALLED)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def _text(function: Any) -> Any:
    """Its own source, with no comments or layout, which another version of Python reads the same. Else its bytecode."""
    code = function.__code__
    try:
        nodes: list[Any] = list(ast.walk(ast.parse(source_of(function))))
    except SyntaxError:
        nodes = []
    defined = (x for x in nodes if isinstance(x, ast.FunctionDef | ast.Lambda))
    own = [x for x in defined if min(y.lineno for y in [x, *getattr(x, "decorator_list", [])]) == code.co_firstlineno]
    compiled = [
        [x.co_code.hex(), x.co_names, [repr(y) for y in x.co_consts if type(y) is not CodeType]] for x in _codes(code)
    ]
    return list(map(ast.unparse, own)) or compiled


def _used_by(function: Any) -> dict[str, Any]:
    """The globals, enclosed variables and defaults that it names, and what it takes from the user's other modules."""
    names = {name for code in _codes(function.__code__) for name in code.co_names}
    used = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    used.update(inspect.getclosurevars(function).nonlocals)
    for module in [x for x in used.values() if isinstance(x, ModuleType) and not _is_installed(x)]:
        used.update({f"{module.__name__}.{name}": vars(module)[name] for name in names & vars(module).keys()})
    return {**used, "": [function.__defaults__, function.__kwdefaults__]}


def _described(thing: Any, within: frozenset[int]) -> Any:
    def each(*parts: Any) -> list[Any]:
        return [_described(part, within | {id(thing)}) for part in parts]

    if thing is None or isinstance(thing, bool | int | float | str | bytes):
        return repr(thing)
    if id(thing) in within or isinstance(thing, ModuleType):
        return None
    if isinstance(thing, Mapping | set | frozenset):
        return sorted(each(*(thing.items() if isinstance(thing, Mapping) else thing)), key=str)
    if isinstance(thing, list | tuple):
        return each(*thing)
    if isinstance(thing, re.Pattern):
        return each(thing.pattern, int(thing.flags))
    if isinstance(thing, functools.partial):
        return each(thing.func, thing.args, thing.keywords)
    if inspect.ismethod(thing):
        return each(thing.__func__, thing.__self__)
    if callable(thing) and hasattr(thing, "__wrapped__"):
        return each(thing.__wrapped__)
    if inspect.isfunction(thing):
        return thing.__qualname__ if _is_installed(thing) else [_text(thing), *each(_used_by(thing))]
    if isinstance(thing, type):
        own = (vars(kind) for kind in thing.__mro__ if not _is_installed(kind))
        return [thing.__qualname__, *each(*({k: v for k, v in x.items() if k[:2] != "__" or callable(v)} for x in own))]
    # Of a library's object, such as a model, only the plain settings count.
    state = getattr(thing, "__dict__", {}).items()
    is_plain = lambda value: isinstance(value, bool | int | float | str)  # noqa: E731
    return each(
        type(thing), {k: v for k, v in state if not _is_installed(type(thing)) or (k[0] != "_" and is_plain(v))}
    )


def code_fingerprint(thing: Any) -> str:
    """Of a function or an object: its code, and the plain values and the user's other functions that it uses."""
    return digest(_described(thing, frozenset()))
