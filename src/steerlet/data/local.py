"""The shards of what is on disk, by split, with notes on what was decided about its files."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from steerlet.data.files import WORKBOOKS, class_folders, is_folder_of_articles, sort_into_splits, split_named
from steerlet.data.formats import stem_and_format
from steerlet.data.memory import MemoryShard
from steerlet.data.settings import SPLITS, ReadSettings, Split
from steerlet.data.shards import FileShard, Shard
from steerlet.data.workbooks import sheets_of
from steerlet.errors import DataError, first_line


def _listed(names: list[Any]) -> str:
    shown = ", ".join(getattr(name, "name", name) for name in names[:3])
    return shown + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


@dataclass
class Local:
    settings: ReadSettings
    splits: dict[Split, list[Shard]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def _note(self, why: str, names: list[Any]) -> None:
        self.notes += [f"{why}, and not read: {_listed(names)}."] if names else []

    def _take_named(self, named: dict[str, Shard]) -> None:
        """By their names' splits, if one is named for training. Otherwise those named for none are for training."""
        splits = {name: split_named(name) for name in named}
        has_train, is_alone = "train" in splits.values(), None not in splits.values() and len(named) == 1
        self._note("Named for no split", [name for name, split in splits.items() if has_train and not split])
        for name, split in splits.items():
            if split or not has_train:
                self.splits.setdefault("train" if is_alone else split or "train", []).append(named[name])
        if "train" not in self.splits:
            self.splits = {"train": list(named.values())}

    def add_saved(self, folder: Path) -> None:
        """What `save_to_disk` of `datasets` wrote."""
        import datasets

        try:
            found = datasets.load_from_disk(str(folder), keep_in_memory=False)
        except Exception as error:  # Its JSON and Arrow readers each raise their own kinds.
            raise DataError(
                f"{folder} cannot be read as a saved dataset: {first_line(error)} Save it again."
            ) from error
        named = found if isinstance(found, dict) else {"": found}
        self._take_named({name: MemoryShard(rows, str(folder / name)) for name, rows in named.items()})

    def _shards(self, file: Path, label: str | None) -> list[Any]:
        if stem_and_format(file)[1] not in WORKBOOKS:
            return [FileShard(file, label)]
        sheets, others = sheets_of(file, self.settings)
        self._note(f"Sheets of {file.name} that are hidden or lack the columns", others)
        return sheets

    def add_files(self, files: list[Path], passed_over: list[Path]) -> None:
        splits, left_out = sort_into_splits(files)
        self._note("Not data", passed_over)
        self._note("Named for no split", left_out)
        if self.settings.text_unit == "auto" and is_folder_of_articles(files):
            self.settings = replace(self.settings, text_unit="file")
            self.notes.append("Each .txt file is read as one document. For one a line, add --data.text_unit line.")
        if labels := class_folders([file for own in splits.values() for file in own]):
            self.notes.append(f"Each folder's name is read as a label: {_listed(sorted(set(labels.values())))}.")
        found = {
            x: [one for file in splits[x] for one in self._shards(file, labels.get(file))]
            for x in SPLITS
            if x in splits
        }
        if len(files) == 1 and stem_and_format(files[0])[1] in WORKBOOKS:
            self._take_named({sheet.title: sheet for sheet in found["train"]})
        else:
            self.splits = found
