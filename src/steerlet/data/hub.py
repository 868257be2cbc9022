"""Hugging Face datasets, streamed through `datasets`, or read from the copy that `steerlet prepare` made."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec

from steerlet.console import notice, progress
from steerlet.data.columns import needed_columns
from steerlet.data.documents import BadRow
from steerlet.data.layout import split_named
from steerlet.data.rows import Row, classes_in
from steerlet.data.settings import ReadSettings, Split
from steerlet.data.shards import FileShard, Shard
from steerlet.errors import DataError, first_line
from steerlet.keys import digest
from steerlet.storage import build_once, cache_root

_ASSUMED_SHARD_BYTES = 2**28  # A stream does not tell its size. This is enough to count as a large corpus.
_COPY_VERSION = 2  # Raise it when a copy would hold other splits or columns.


@dataclass(frozen=True)
class HubShard:
    """A shard of a Hub dataset, which is read from its `stream` or from its `copy`.

    Its name, size and fingerprint are the same either way, so a run can go on with the other.
    """

    name: str
    revision: str
    stream: Any = None
    copy: Path | None = None
    size: int = _ASSUMED_SHARD_BYTES
    row_count: float | None = None  # Its share of those that the dataset's card gives for the split

    def fingerprint(self, thorough: bool) -> str:
        return digest([self.name, self.revision])

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        if self.copy:
            return FileShard(self.copy).rows(settings)
        return dataset_rows(self.stream, self.name, settings)


def dataset_classes(dataset: Any, settings: ReadSettings) -> list[str]:
    """The names of a `datasets` dataset's labels, where those are a `ClassLabel`."""
    if not dataset.features:
        return []
    return classes_in(dataset.features, needed_columns(dataset.features, settings))


def dataset_rows(dataset: Any, name: str, settings: ReadSettings) -> Iterator[Row]:
    """The rows of a `datasets` dataset or stream, with each `ClassLabel` as its name."""
    try:
        features = dataset.features or {}
        if features:
            # Several roles may be fields of one column.
            distinct_columns = dict.fromkeys(needed_columns(features, settings).values())
            dataset = dataset.select_columns(list(distinct_columns))
        class_names = {column: feature.names for column, feature in features.items() if hasattr(feature, "int2str")}
        for number, row in enumerate(dataset, 1):
            for column in class_names.keys() & row.keys():
                index = row[column]
                has_label = index not in (None, -1)  # The Hub writes -1 for "no label".
                row[column] = class_names[column][index] if has_label else None
            yield Row(f"row {number}", row)
    except BadRow as problem:
        raise DataError(f"{name}: {problem}.") from None
    except Exception as error:  # The network, the Hub client and each file format raise their own kinds.
        raise DataError(f"{name} cannot be read: {first_line(error)}. Try the same command again.") from error


def _copy_name(name: str, settings: ReadSettings) -> str:
    """The cache's name for the copy of a dataset, which holds only the columns that these settings read."""
    key: list[Any] = [_COPY_VERSION, name, settings.subset, settings.text_column, settings.label_column]
    if settings.exchange_columns:
        key.append(settings.exchange_columns)
    return f"hub-{digest(key)}"


def _splits_read(name: str, hub_names: list[str]) -> dict[str, Split]:
    """The split that each of a dataset's own is read as. A notice names those that are not read."""
    if len(hub_names) == 1:
        return {hub_names[0]: "train"}
    splits = {}
    for hub_name in hub_names:
        split = split_named(hub_name)
        if split is not None:
            splits[hub_name] = split
    if "train" not in splits.values():
        raise DataError(f"{name} has no train split; its splits are {', '.join(hub_names)}. Save the one you want.")
    others = [hub_name for hub_name in hub_names if hub_name not in splits]
    if others:
        notice(f"Splits of {name} that are not train, validation or test, and are not read: {', '.join(others)}.")
    return splits


def _streamed(name: str, settings: ReadSettings) -> dict[Split, list[HubShard]]:
    """The shards of each split of a dataset, as streams from the Hub."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, settings.subset)
        streams = builder.as_streaming_dataset()
    except Exception as error:  # As above.
        raise DataError(
            f"{name} is no file or folder here, and could not be opened as a Hub dataset: {first_line(error)}\n"
            "Check the path. For a node with no network, run `steerlet prepare` first."
        ) from error
    # The files' addresses hold the dataset's commit.
    addresses = {str(split): list(map(str, files)) for split, files in builder.config.data_files.items()}
    revision = digest(addresses)
    on_card = builder.info.splits or {}

    splits: dict[Split, list[HubShard]] = {}
    for hub_name, split in _splits_read(name, list(streams)).items():
        stream = streams[hub_name]
        count = stream.num_shards
        rows_per_shard = None
        if hub_name in on_card and on_card[hub_name].num_examples:
            rows_per_shard = on_card[hub_name].num_examples / count
        shards = splits.setdefault(split, [])
        for index in range(count):
            shard_name = f"{name} ({hub_name} {index})"
            shards.append(HubShard(shard_name, revision, stream.shard(count, index), row_count=rows_per_shard))
    return splits


def hub_splits(name: str, settings: ReadSettings) -> dict[Split, list[Shard]]:
    """The shards of each split of a dataset: from its copy in the cache if there is one, and else from the Hub."""
    folder = cache_root() / _copy_name(name, settings)
    if not folder.is_dir():
        return {split: list(shards) for split, shards in _streamed(name, settings).items()}
    splits: dict[Split, list[Shard]] = {}
    for split, entries in json.loads((folder / "shards.json").read_text()).items():
        splits[split] = [
            HubShard(entry["name"], entry["revision"], copy=folder / entry["file"], row_count=entry.get("rows"))
            for entry in entries
        ]
    return splits


def _write_copy(shard: HubShard, path: Path, settings: ReadSettings) -> None:
    with fsspec.open(path, "wt", compression="zstd", expand=False) as file:
        for row in shard.rows(settings):
            file.write(json.dumps(row.content, default=str) + "\n")


def copy_from_hub(name: str, settings: ReadSettings) -> None:
    """Keep the needed columns of every shard in the cache."""

    def build(folder: Path) -> None:
        splits = _streamed(name, settings)
        entries: dict[str, list[dict[str, Any]]] = {split: [] for split in splits}
        with progress(f"Copying {name}", sum(map(len, splits.values()))) as advance:
            for split, shards in splits.items():
                for index, shard in enumerate(shards):
                    file_name = f"{split}-{index}.jsonl.zst"
                    _write_copy(shard, folder / file_name, settings)
                    entry = {"name": shard.name, "revision": shard.revision, "file": file_name, "rows": shard.row_count}
                    entries[split].append(entry)
                    advance(1)
        (folder / "shards.json").write_text(json.dumps(entries))

    build_once(_copy_name(name, settings), build)
