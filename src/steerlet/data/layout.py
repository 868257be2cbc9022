"""What the names of a source's files and folders say: which split each file belongs to, and which label."""

import os
import re
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from steerlet.data.formats import stem_and_format
from steerlet.data.settings import Split

_SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
}
_POLES = {"positive", "negative"}
_ANY_SPLIT = "|".join(_SPLIT_NAMES)
# train-00001-of-00004 is a split's file; train-derails-in-ohio is an article.
_SPLIT_STEM = re.compile(rf"({_ANY_SPLIT})(?:[-_.]?(?:part|shard)?[-_.]?\d.*)?")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({_ANY_SPLIT})(?![a-z])")


class Layout(NamedTuple):
    """A source's files, sorted into splits.

    Attributes:
        splits: The files of each split.
        left_out: Files that are named for no split, and lie beside some that are.
        titles: Names of files or folders that could be a split's, but were taken for a note's or a topic's.
    """

    splits: dict[Split, list[Path]]
    left_out: list[Path]
    titles: list[str]


class _Mark(NamedTuple):
    """The `name` of a file or a folder, and the `word` in it that names a split."""

    name: str
    word: str


def split_named(name: str) -> Split | None:
    """The split that a name such as `dev` or `train-00001` stands for, if any."""
    match = _SPLIT_STEM.fullmatch(name.strip().lower())
    return _SPLIT_NAMES[match[1]] if match else None


def _common_folder(files: list[Path]) -> Path:
    return Path(os.path.commonpath([file.absolute() for file in files]))


def _marks_in_paths(files: list[Path]) -> dict[Path, _Mark]:
    """The marks of files whose name or folder is a split's, as in train/1.txt and test.csv. The outermost counts."""
    root = _common_folder(files)
    marks: dict[Path, _Mark] = {}
    for file in files:
        folders = file.absolute().relative_to(root).parts[:-1]
        stems = [*map(str.lower, folders), stem_and_format(file).stem]
        for name, stem in zip([*folders, file.name], stems, strict=True):
            match = _SPLIT_STEM.fullmatch(stem)
            if match:
                marks.setdefault(file, _Mark(name, match[1]))
    return marks


def _marks_within_names(files: list[Path], are_notes: bool) -> dict[Path, _Mark]:
    """The marks within names such as news_train.csv and news_test.csv. There are none unless every file has one."""
    marks = {}
    remainders = set()
    for file in files:
        stem = stem_and_format(file).stem
        words = _SPLIT_WORD.findall(stem)
        if len(words) != 1:
            return {}
        marks[file] = _Mark(file.name, words[0])
        remainders.add(re.sub(r"\d", "", _SPLIT_WORD.sub("", stem)))
    # "Dev diary" and "Training log" are titles. Names of splits differ in the split's word and in numbers alone.
    if are_notes and len(remainders) > 1:
        return {}
    return marks


def _notes_are_split(marks: dict[Path, _Mark], files: list[Path]) -> bool:
    """Whether the marks on notes are meant as splits.

    People call notes and their folders Dev, Training or Test too, so a name or two among others make no split.
    """
    words = {mark.word for mark in marks.values()}
    splits = {_SPLIT_NAMES[word] for word in words}
    if len(marks) == len(files):
        return "train" in splits
    return "train" in words and len(splits) > 1 and 2 * len(marks) > len(files)


def sort_into_splits(files: list[Path], are_notes: bool) -> Layout:
    """Files by the split that they or their folders are named for."""
    if len(files) == 1:
        return Layout({"train": files}, [], [])
    marks = _marks_in_paths(files)
    if len(marks) < len(files):
        within_names = _marks_within_names(files, are_notes)
        if within_names:
            marks = within_names
    all_for_training = Layout({"train": files}, [], titles=sorted({mark.name for mark in marks.values()}))
    if are_notes and not _notes_are_split(marks, files):
        return all_for_training

    splits: dict[Split, list[Path]] = {}
    for file, mark in marks.items():
        splits.setdefault(_SPLIT_NAMES[mark.word], []).append(file)
    unnamed = [file for file in files if file not in marks]
    if "train" in splits:
        return Layout(splits, unnamed, [])
    if unnamed:
        return Layout({"train": unnamed, **splits}, [], [])
    return all_for_training


def class_folders(layout: Layout) -> dict[Path, str]:
    """Each file's label, where all are .txt files in folders of two names or more, none of which is a split."""
    files = list(chain.from_iterable(layout.splits.values()))
    root = _common_folder(files)
    if any(stem_and_format(file).format != ".txt" or file.absolute().parent == root for file in files):
        return {}
    labels = {file: file.absolute().parent.name for file in files}
    names = set(labels.values())
    if len(names) == 1 or any(split_named(name) for name in names.difference(layout.titles)):
        return {}
    return labels


def pole_files(layout: Layout) -> dict[Path, str]:
    """Each file's label, where all are named positive.txt or negative.txt, and there are both.

    Other names are no labels, since chapter1.txt beside chapter2.txt is as likely as any two classes.
    """
    labels = {}
    for files in layout.splits.values():
        for file in files:
            stem, kind = stem_and_format(file)
            if kind != ".txt":
                return {}
            labels[file] = stem
    return labels if set(labels.values()) == _POLES else {}
