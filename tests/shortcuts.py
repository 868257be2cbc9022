"""Work that every tiny run would repeat, and that no test looks at. A new interpreter still does all of it."""

import os
import re

from steerlet.training import settings


def take():
    _build_each_parser_once()
    os.fsync = _check_descriptor
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Starting threads takes longer than reading tiny weights.
    re._MAXCACHE = 2**14  # Loading a model compiles more patterns than the cache holds.


def _check_descriptor(descriptor):
    """In the place of waiting for the disk. A killed process loses nothing that it has written, and no power fails."""
    os.fstat(descriptor)


def _build_each_parser_once():
    """Reading the signatures behind a recipe's flags takes a fifth of the time of a tiny run."""
    build = settings._parser
    built = {}

    def parser(recipe, parts, live, command, description):
        key = (recipe, parts.model, parts.data, *live, command, description)
        if key not in built:
            built[key] = build(recipe, parts, live, command, description)
        return built[key]

    settings._parser = parser
