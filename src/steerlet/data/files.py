"""Which files a path or a glob means."""

import glob
import os
import re
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, NoReturn

from steerlet.data.formats import BARE, FORMATS, stem_and_format
from steerlet.data.outputs import outputs_among
from steerlet.errors import DataError

WORKBOOKS = (".xlsx", ".xlsm")
#: For messages
READABLE = f"{', '.join(kind for kind in FORMATS if kind != BARE)}, which may end in .gz or .zst, or {WORKBOOKS[0]}"
_WILDCARD = re.compile(r"[*?[]")


class SourceFiles(NamedTuple):
    """A source's `files`, and the `outputs` of steerlet's own that lie among them."""

    files: list[Path]
    outputs: list[Path]


def _refuse_folder(error: OSError) -> NoReturn:
    raise DataError(f"{error.filename} cannot be read: {error.strerror}. Fix its permissions, or move it.")


def _visible_files(folder: Path) -> list[Path]:
    """The files under a folder, but for hidden ones, the leavings of macOS and the lock files of Office."""
    files = []
    for parent, subfolders, names in os.walk(folder, onerror=_refuse_folder, followlinks=True):
        real = Path(parent).resolve()
        for name in list(subfolders):
            links_back = real.is_relative_to((real / name).resolve())
            if links_back or name.startswith((".", "__MACOSX")):
                subfolders.remove(name)
        files += [Path(parent, name) for name in names if not name.startswith((".", "~$"))]
    return files


def find_files(source: str) -> SourceFiles | None:
    """The files that a path or a glob matches, or None where nothing on disk does."""
    path = Path(source).expanduser()
    if path.is_file():
        if stem_and_format(path).format not in (*FORMATS, *WORKBOOKS):
            raise DataError(f"{source} is not of a kind that can be read. Save it as one of {READABLE}.")
        return SourceFiles([path], [])
    if path.is_dir():
        root = path
        matches = [path]
    else:
        root = Path(*takewhile(lambda part: not _WILDCARD.search(part), path.parts))
        matches = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if not matches:
        return None

    everything = set()
    for match in matches:
        everything.update(_visible_files(match) if match.is_dir() else [match])
    files = sorted(everything)
    outputs = outputs_among(files, root)
    if outputs:
        others = [file for file in files if outputs.isdisjoint([file, *file.parents])]
        # A glob that matches nothing else, such as runs/*/samples/*.jsonl, asks for those very files.
        if others or path.is_dir():
            return SourceFiles(others, sorted(outputs))
    return SourceFiles(files, [])


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` of `datasets` wrote a folder."""
    if (folder / "dataset_dict.json").is_file():
        return True
    return (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
