"""A user's class or function, by its import path: `package.module:name`, `package.module.name` or `file.py:name`."""

import importlib.util
import inspect
import linecache
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from steerlet.errors import UserError

_PATH = re.compile(r"(?:.+\.py:|[A-Za-z_][\w.]*[:.])[A-Za-z_]\w*")


def is_import_path(text: str) -> bool:
    """Whether a text has the form of an import path, and is no file of settings."""
    return bool(_PATH.fullmatch(text)) and not Path(text).exists() and not text.endswith((".yaml", ".yml", ".json"))


def _from_file(file: Path) -> ModuleType:
    """A file's module. It is run only once, or its classes would exist twice."""
    for module in list(sys.modules.values()):
        if vars(module).get("__file__") == str(file.resolve()):
            return module
    name = file.stem
    if name in sys.modules:
        name += f"_{len(sys.modules)}"
    spec: Any = importlib.util.spec_from_file_location(name, file.resolve())
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
    return sys.modules[name]


def import_object(path: str) -> Any:
    """The class or function at an import path.

    A module that Python does not find is looked for under the working folder, as `python -m` would.
    """
    separator = ":" if ":" in path else "."
    home, _, name = path.rpartition(separator)
    is_file = home.endswith(".py")
    try:
        if is_file:
            module = _from_file(Path(home).expanduser())
        else:
            module = importlib.import_module(home)
    except (ModuleNotFoundError, FileNotFoundError) as error:
        local_file = Path(f"{home.replace('.', '/')}.py")
        if is_file or not local_file.is_file():
            raise UserError(
                f"{path} cannot be imported: {error}. Give package.module:name, or file.py:name."
            ) from error
        module = _from_file(local_file)
    if not hasattr(module, name):
        raise UserError(f"{path} cannot be imported: {home} has no {name!r}.")
    return getattr(module, name)


def path_of(thing: Any) -> str:
    """What `import_object` finds it by. A script, or a file that is no part of a package, is named by its path."""
    module = sys.modules[thing.__module__]
    home = thing.__module__
    if not module.__package__ and getattr(module, "__file__", None):
        home = Path(str(module.__file__)).resolve()
    return f"{home}:{thing.__qualname__}"


def source_of(function: Any) -> str:
    """The whole file that defines a function, or the notebook's cell. With neither, its compiled code."""
    code = inspect.unwrap(function).__code__
    linecache.checkcache(code.co_filename)
    return "".join(linecache.getlines(code.co_filename)) or repr((code.co_code, code.co_consts, code.co_names))
