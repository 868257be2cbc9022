"""The shards of what is on disk, by split, with notes on what was decided about its files."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from steerlet.data.files import READABLE, WORKBOOKS, Found
from steerlet.data.formats import stem_and_format
from steerlet.data.kinds import are_notes, data_files, is_folder_of_articles, listed, listed_by_kind
from steerlet.data.layout import Layout, class_folders, pole_files, sort_into_splits, split_named
from steerlet.data.memory import MemoryShard
from steerlet.data.settings import SPLITS, ReadSettings, Split
from steerlet.data.shards import FileShard, Shard
from steerlet.data.workbooks import sheets_of
from steerlet.errors import DataError, first_line


@dataclass
class Local:
    settings: ReadSettings
    splits: dict[Split, list[Shard]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def _note(self, why: str, names: list[Path] | list[str]) -> None:
        if names:
            self.notes.append(f"{why}, and not read: {listed(names)}.")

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

    def _choose(self, source: str, found: Found) -> list[Path]:
        """The files to read. Each of the others is noted."""
        if Path(source).expanduser().is_file():
            return found.files
        files = data_files(found.files, self.settings)
        self._note("Runs, models or the cache", found.outputs)
        if others := sorted(set(found.files) - set(files)):
            self.notes.append(f"Not data, and not read: {listed_by_kind(others)}.")
        if not files:
            raise DataError(" ".join([f"{source} holds no data files. They end in {READABLE}.", *self.notes]))
        for file in files:
            if not file.is_file():
                raise DataError(f"{file} is a broken link, or no ordinary file. Fix it or remove it.")
        return files

    def _labels_by_name(self, layout: Layout) -> dict[Path, str]:
        """Each file's label, where its folder's name or its own is one."""
        for owner, labels in (("folder", class_folders(layout)), ("file", pole_files(layout))):
            if labels:
                self.notes.append(f"Each {owner}'s name is read as a label: {listed(sorted(set(labels.values())))}.")
                return labels
        return {}

    def add_files(self, source: str, found: Found) -> None:
        files = self._choose(source, found)
        layout = sort_into_splits(files, are_notes(files, self.settings))
        self._note("Named for no split", layout.left_out)
        if layout.titles:
            self.notes.append(
                f"Read like the other files, and not as splits: {listed(layout.titles)}. For splits of your own, put "
                "every file under train/, validation/ or test/."
            )
        if self.settings.text_unit == "auto" and is_folder_of_articles(files):
            self.settings = replace(self.settings, text_unit="file")
            self.notes.append("Each .txt file is read as one document. For one a line, add --data.text_unit line.")
        labels = self._labels_by_name(layout)

        shards: dict[Split, list[Any]] = {}
        for split in SPLITS:
            for file in layout.splits.get(split, []):
                shards.setdefault(split, []).extend(self._shards(file, labels.get(file)))
        if len(files) == 1 and stem_and_format(files[0])[1] in WORKBOOKS:
            self._take_named({sheet.title: sheet for sheet in shards["train"]})
        else:
            self.splits = shards
