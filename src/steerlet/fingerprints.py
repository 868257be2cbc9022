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

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _is_installed(thing: Any) -> bool:
    """Whether a module, function or class is a library's, and so is known by its name alone."""
    module: Any = thing
    if not isinstance(thing, ModuleType):
        module = sys.modules.get(getattr(thing, "__module__", None) or "")
    package = getattr(module, "__name__", "").partition(".")[0]
    if package == "steerlet" or package in sys.builtin_module_names:
        return True
    file = getattr(module, "__file__", None) or ""
    return file.startswith(_LIBRARY_FOLDERS)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    """A code object, and those of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _source(function: Any) -> list[str]:
    """The definitions that start on a function's first line, with no comments or layout. It is empty with no source."""
    try:
        tree = ast.parse(source_of(function))
    except SyntaxError:
        return []
    definitions = []
    for node in ast.walk(tree):
        if not isinstance(node, ast.FunctionDef | ast.Lambda):
            continue
        decorators = getattr(node, "decorator_list", [])
        first_line = min(part.lineno for part in [node, *decorators])
        if first_line == function.__code__.co_firstlineno:
            definitions.append(ast.unparse(node))
    return definitions


def _bytecode(function: Any) -> list[Any]:
    blocks = []
    for code in _nested_code(function.__code__):
        constants = [repr(constant) for constant in code.co_consts if type(constant) is not CodeType]
        blocks.append([code.co_code.hex(), code.co_names, constants])
    return blocks


def _used_by(function: Any) -> dict[str, Any]:
    """The globals, enclosed variables and defaults that a function names, and what it takes from the user's modules."""
    names: set[str] = set()
    for code in _nested_code(function.__code__):
        names.update(code.co_names)
    used = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    used.update(inspect.getclosurevars(function).nonlocals)

    user_modules = [value for value in used.values() if isinstance(value, ModuleType) and not _is_installed(value)]
    for module in user_modules:
        for name in names & vars(module).keys():
            used[f"{module.__name__}.{name}"] = vars(module)[name]
    used[""] = [function.__defaults__, function.__kwdefaults__]  # No variable has that name.
    return used


def _class_members(cls: type) -> list[dict[str, Any]]:
    """For a class and each of its bases that is the user's: its attributes, less those that Python adds."""
    members = []
    for base in cls.__mro__:
        if not _is_installed(base):
            attributes = vars(base).items()
            members.append({name: value for name, value in attributes if callable(value) or name[:2] != "__"})
    return members


def _object_state(thing: Any) -> dict[str, Any]:
    """An object's attributes. Of a library's object, such as a model, only the plain public settings count."""
    attributes = dict(getattr(thing, "__dict__", {}))
    if not _is_installed(type(thing)):
        return attributes
    settings = {}
    for name, value in attributes.items():
        if not name.startswith("_") and isinstance(value, bool | int | float | str):
            settings[name] = value
    return settings


def _described(thing: Any, ancestors: frozenset[int]) -> Any:
    """A JSON value that changes when `thing` does. `ancestors` are the ids of what holds it, which end a cycle."""

    def describe_each(*parts: Any) -> list[Any]:
        return [_described(part, ancestors | {id(thing)}) for part in parts]

    if thing is None or isinstance(thing, bool | int | float | str | bytes):
        return repr(thing)
    if id(thing) in ancestors or isinstance(thing, ModuleType):
        return None
    if isinstance(thing, Mapping):
        return sorted(describe_each(*thing.items()), key=str)
    if isinstance(thing, set | frozenset):
        return sorted(describe_each(*thing), key=str)
    if isinstance(thing, list | tuple):
        return describe_each(*thing)
    if isinstance(thing, re.Pattern):
        return describe_each(thing.pattern, int(thing.flags))
    if isinstance(thing, functools.partial):
        return describe_each(thing.func, thing.args, thing.keywords)
    if inspect.ismethod(thing):
        return describe_each(thing.__func__, thing.__self__)
    if callable(thing) and hasattr(thing, "__wrapped__"):
        return describe_each(thing.__wrapped__)
    if inspect.isfunction(thing):
        if _is_installed(thing):
            return thing.__qualname__
        code: list[Any] = _source(thing)  # Another version of Python reads it the same, unlike bytecode.
        if not code:
            code = _bytecode(thing)
        return [code, *describe_each(_used_by(thing))]
    if isinstance(thing, type):
        return [thing.__qualname__, *describe_each(*_class_members(thing))]
    return describe_each(type(thing), _object_state(thing))


def code_fingerprint(thing: Any) -> str:
    """A digest of a function or an object: its code, and the plain values and the user's functions that it uses."""
    return digest(_described(thing, frozenset()))
