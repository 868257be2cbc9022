"""The shards of what is on disk, by split, with notes on what was decided about its files."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from steerlet.data.files import READABLE, WORKBOOKS, SourceFiles, find_files, is_saved_dataset
from steerlet.data.formats import stem_and_format
from steerlet.data.kinds import are_notes, data_files, is_folder_of_articles, listed, listed_by_kind
from steerlet.data.layout import Layout, class_folders, pole_files, sort_into_splits, split_named
from steerlet.data.memory import MemoryShard
from steerlet.data.settings import SPLITS, ReadSettings, Split
from steerlet.data.shards import FileShard, Shard
from steerlet.data.workbooks import Sheet, sheets_of
from steerlet.errors import DataError, first_line


@dataclass
class Local:
    """A source on disk. `settings` has what `auto` came to, and `notes` what the user is to be told."""

    settings: ReadSettings
    splits: dict[Split, list[Shard]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def _note_unread(self, why: str, names: list[Path] | list[str]) -> None:
        if names:
            self.notes.append(f"{why}, and not read: {listed(names)}.")

    def _add_named(self, shards: Mapping[str, Shard]) -> None:
        """Sort sheets, or the parts of a saved dataset, into the splits that they are named for."""
        unnamed = []
        for name, shard in shards.items():
            split = split_named(name)
            if split is None:
                unnamed.append(name)
            else:
                self.splits.setdefault(split, []).append(shard)
        if "train" in self.splits:
            self._note_unread("Named for no split", unnamed)
        elif unnamed:
            self.splits["train"] = [shards[name] for name in unnamed]
        else:  # With nothing else to train on, the names are no splits.
            self.splits = {"train": list(shards.values())}

    def add_saved(self, folder: Path) -> None:
        """Add what `save_to_disk` of `datasets` wrote."""
        import datasets

        try:
            saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
        except Exception as error:  # Its JSON and Arrow readers each raise their own kinds.
            raise DataError(
                f"{folder} cannot be read as a saved dataset: {first_line(error)} Save it again."
            ) from error
        by_name = saved if isinstance(saved, dict) else {"": saved}
        self._add_named({name: MemoryShard(rows, str(folder / name)) for name, rows in by_name.items()})

    def _sheets(self, workbook: Path) -> list[Sheet]:
        sheets = sheets_of(workbook, self.settings)
        self._note_unread(f"Sheets of {workbook.name} that are hidden or lack the columns", sheets.left_out)
        return sheets.read

    def _files_to_read(self, source: str, matched: SourceFiles) -> list[Path]:
        """Those of a source's files that are its data. Each of the others is noted."""
        if Path(source).expanduser().is_file():
            return matched.files
        files = data_files(matched.files, self.settings)
        self._note_unread("Runs, models or the cache", matched.outputs)
        others = sorted(set(matched.files) - set(files))
        if others:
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

    def add_files(self, source: str, matched: SourceFiles) -> None:
        """Add a source's data files, each to its split."""
        files = self._files_to_read(source, matched)
        layout = sort_into_splits(files, are_notes(files, self.settings))
        self._note_unread("Named for no split", layout.left_out)
        if layout.titles:
            self.notes.append(
                f"Read like the other files, and not as splits: {listed(layout.titles)}. For splits of your own, put "
                "every file under train/, validation/ or test/."
            )
        if self.settings.text_unit == "auto" and is_folder_of_articles(files):
            self.settings = replace(self.settings, text_unit="file")
            self.notes.append("Each .txt file is read as one document. For one a line, add --data.text_unit line.")
        labels = self._labels_by_name(layout)

        if len(files) == 1 and _is_workbook(files[0]):  # Then its sheets' names are the splits.
            self._add_named({sheet.title: sheet for sheet in self._sheets(files[0])})
            return
        for split in SPLITS:
            for file in layout.splits.get(split, []):
                shards = self.splits.setdefault(split, [])
                if _is_workbook(file):
                    shards += self._sheets(file)
                else:
                    shards.append(FileShard(file, labels.get(file)))


def _is_workbook(file: Path) -> bool:
    return stem_and_format(file).format in WORKBOOKS


def read_local(source: str, settings: ReadSettings) -> Local | None:
    """What a path or a glob stands for on disk, or None where nothing there matches it."""
    if not source:  # As a path, it would be the working folder.
        return None
    local = Local(settings)
    path = Path(source).expanduser()
    if is_saved_dataset(path):
        local.add_saved(path)
        return local
    matched = find_files(source)
    if matched is None:
        return None
    local.add_files(source, matched)
    return local
