"""The built-in kinds of guide. Defining a subclass of `Guide` makes its kind known, so each must be imported."""

import pkgutil
from importlib import import_module
from importlib.util import find_spec

from steerlet import guides

#: The kinds that are not in the guide.py of a folder, and have no keyword that imports them
_OTHER_MODULES = ("adapter", "voice.output_layer")


def import_built_in_kinds() -> None:
    """Import the guide.py of each folder under `guides/`, so that a new folder needs no line here."""
    for folder in pkgutil.iter_modules(guides.__path__):
        name = f"steerlet.guides.{folder.name}.guide"
        if folder.ispkg and find_spec(name):
            import_module(name)
    for name in _OTHER_MODULES:
        import_module(f"steerlet.guides.{name}")
