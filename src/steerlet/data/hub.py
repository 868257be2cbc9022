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

_ASSUMED_SHARD_BYTES = 2**28
_COPY_VERSION = 2  # Raise it when a copy would hold other splits or columns.


@dataclass(frozen=True)
class HubShard:
    """Its name, size and fingerprint are the same whether it is streamed or copied, so a run can use either."""

    name: str
    revision: str
    stream: Any = None
    copy: Path | None = None
    size: int = _ASSUMED_SHARD_BYTES
    row_count: float | None = None  # Its share of those that the dataset's card gives for the split

    def fingerprint(self, thorough: bool) -> str:
        return digest([self.name, self.revision])

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        return FileShard(self.copy).rows(settings) if self.copy else dataset_rows(self.stream, self.name, settings)


def dataset_classes(dataset: Any, settings: ReadSettings) -> list[str]:
    return classes_in(dataset.features, needed_columns(dataset.features, settings)) if dataset.features else []


def dataset_rows(dataset: Any, name: str, settings: ReadSettings) -> Iterator[Row]:
    """Of a `datasets` dataset or stream."""
    try:
        features = dataset.features or {}
        if features:
            dataset = dataset.select_columns(list(dict.fromkeys(needed_columns(features, settings).values())))
        classes = {column: feature.names for column, feature in features.items() if hasattr(feature, "int2str")}
        for number, row in enumerate(dataset, 1):
            for column in classes.keys() & row.keys():  # The Hub writes -1 for "no label".
                row[column] = None if row[column] in (None, -1) else classes[column][row[column]]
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


def _streamed(name: str, settings: ReadSettings) -> dict[Split, list[HubShard]]:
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
    revision = digest({str(split): list(map(str, files)) for split, files in builder.config.data_files.items()})
    named = {given: "train" if len(streams) == 1 else split_named(given) for given in streams}
    if "train" not in named.values():
        raise DataError(f"{name} has no train split; its splits are {', '.join(streams)}. Save the one you want.")
    if others := [given for given, split in named.items() if not split]:
        notice(f"Splits of {name} that are not train, validation or test, and are not read: {', '.join(others)}.")
    splits: dict[Any, list[HubShard]] = {}
    for given, stream in streams.items():
        if split := named[given]:
            count, told = stream.num_shards, builder.info.splits or {}
            rows = told[given].num_examples / count if given in told else None
            splits[split] = splits.get(split, []) + [
                HubShard(f"{name} ({given} {i})", revision, stream.shard(count, i), row_count=rows or None)
                for i in range(count)
            ]
    return splits


def hub_splits(name: str, settings: ReadSettings) -> dict[Split, list[Shard]]:
    folder = cache_root() / _copy_name(name, settings)
    if not folder.is_dir():
        return {split: list(shards) for split, shards in _streamed(name, settings).items()}
    return {
        split: [
            HubShard(shard["name"], shard["revision"], copy=folder / shard["file"], row_count=shard.get("rows"))
            for shard in shards
        ]
        for split, shards in json.loads((folder / "shards.json").read_text()).items()
    }


def copy_from_hub(name: str, settings: ReadSettings) -> None:
    """Keep the needed columns of every shard in the cache."""

    def build(folder: Path) -> None:
        splits = _streamed(name, settings)
        listed: dict[str, list[dict[str, Any]]] = {split: [] for split in splits}
        with progress(f"Copying {name}", sum(map(len, splits.values()))) as advance:
            for split, shards in splits.items():
                for index, shard in enumerate(shards):
                    file = f"{split}-{index}.jsonl.zst"
                    with fsspec.open(folder / file, "wt", compression="zstd", expand=False) as out:
                        out.writelines(json.dumps(row.content, default=str) + "\n" for row in shard.rows(settings))
                    listed[split].append(
                        {"name": shard.name, "revision": shard.revision, "file": file, "rows": shard.row_count}
                    )
                    advance(1)
        (folder / "shards.json").write_text(json.dumps(listed))

    build_once(_copy_name(name, settings), build)
