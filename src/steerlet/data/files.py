"""Which files a path or a glob means, and which split each belongs to."""

import glob
import os
import re
import statistics
from pathlib import Path

from steerlet.data.formats import BARE, FORMATS, MARKDOWN, stem_and_format
from steerlet.data.settings import Split
from steerlet.errors import DataError

_SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    "test": "test",
}
_ANY_SPLIT = "|".join(_SPLIT_NAMES)
# train-00001-of-00004 is a split's file; train-derails-in-ohio is an article.
_SPLIT_STEM = re.compile(rf"({_ANY_SPLIT})(?:[-_.]?(?:part|shard)?[-_.]?\d.*)?")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({_ANY_SPLIT})(?![a-z])")
_NOT_DATA = {"readme", "license", "licence", "source", "dataset_info", "dataset_infos", "dataset_dict"}
WORKBOOKS = (".xlsx", ".xlsm")
_KINDS = f"{', '.join(kind for kind in FORMATS if kind != BARE)}, which may end in .gz or .zst, or {WORKBOOKS[0]}"


def _visible_files(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and not real.is_relative_to((real / name).resolve())
        ]
        found += [Path(parent, name) for name in names if not name.startswith((".", "~$"))]
    return found


def find_files(source: str, markdown: bool = False) -> tuple[list[Path], list[Path]] | None:
    """The files to read and those passed over, or None where nothing on disk matches."""
    path = Path(source).expanduser()
    if path.is_file():
        if stem_and_format(path)[1] not in (*FORMATS, *WORKBOOKS):
            raise DataError(f"{source} is not of a kind that can be read. Save it as one of {_KINDS}.")
        return [path], []
    matches = [path] if path.is_dir() else [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if not matches:
        return None
    everything = sorted({file for match in matches for file in (_visible_files(match) if match.is_dir() else [match])})
    named = {file: stem_and_format(file) for file in everything}

    def of_kinds(*kinds: str) -> list[Path]:
        return [file for file, (stem, kind) in named.items() if kind in kinds and stem not in _NOT_DATA]

    files = of_kinds(*FORMATS.keys() - {BARE, MARKDOWN})
    # Beside other data, a workbook, a bare archive or Markdown is most often a copy of it or notes on it.
    files = files or [file for file, (_, kind) in named.items() if kind in (*WORKBOOKS, BARE)]
    if files == of_kinds(".txt") and (markdown or not files):
        files = of_kinds(".txt", MARKDOWN)
    if not files:
        raise DataError(f"{source} holds no data files. They end in {_KINDS}.")
    for file in files:
        if not file.is_file():
            raise DataError(f"{file} is a broken link, or no ordinary file. Fix it or remove it.")
    return files, sorted(set(everything) - set(files))


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def split_named(name: str) -> Split | None:
    found = _SPLIT_STEM.fullmatch(name.strip().lower())
    return _SPLIT_NAMES[found[1]] if found else None


def class_folders(files: list[Path]) -> dict[Path, str]:
    """Each file's label, where all are .txt files in folders of two names or more, none of which is a split's."""
    labels = {file: file.absolute().parent.name for file in files}
    root = Path(os.path.commonpath([file.absolute() for file in files]))
    are_texts = all(stem_and_format(file)[1] == ".txt" and file.absolute().parent != root for file in files)
    return labels if are_texts and len(names := set(labels.values())) > 1 and not any(map(split_named, names)) else {}


def sort_into_splits(files: list[Path]) -> tuple[dict[Split, list[Path]], list[Path]]:
    """Files by the split that they or their folders are named for, and those left out for lying beside named splits."""
    if len(files) == 1:
        return {"train": files}, []
    root = Path(os.path.commonpath([file.absolute() for file in files]))
    names: dict[Path, str | None] = {}
    for file in files:
        parts = [*file.absolute().relative_to(root).parts[:-1], stem_and_format(file)[0]]
        names[file] = next((found[1] for part in parts if (found := _SPLIT_STEM.fullmatch(part.lower()))), None)
    words = {file: _SPLIT_WORD.findall(stem_and_format(file)[0]) for file in files}
    if not all(names.values()) and all(len(found) == 1 for found in words.values()):  # news_train, news_test
        names = {file: found[0] for file, found in words.items()}

    splits: dict[Split, list[Path]] = {}
    for file, name in names.items():
        if name:
            splits.setdefault(_SPLIT_NAMES[name], []).append(file)
    unnamed = [file for file, name in names.items() if not name]
    if "train" in splits:
        return splits, unnamed
    return ({"train": unnamed, **splits}, []) if unnamed else ({"train": files}, [])


def is_folder_of_articles(files: list[Path]) -> bool:
    """Whether .txt files are many and small, and so are documents themselves rather than lists of documents."""
    sizes = [file.stat().st_size for file in files if stem_and_format(file)[1] == ".txt"]
    return len(sizes) >= 10 and statistics.median(sizes) < 32_000
