"""Rows that are copied into the cache, as Arrow, where any part of them can be read at once."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from steerlet.data.documents import BadRow
from steerlet.data.ranges import RANGE_BYTES
from steerlet.data.rows import Row, Skipped
from steerlet.data.settings import ReadSettings
from steerlet.keys import digest
from steerlet.storage import build_once

_FILE = "rows.arrow"
_NOTES = "notes.json"
# How a row's content is made again from its text, by the kind that is stored with it
_KINDS: dict[str, Callable[[str], Any]] = {"row": str, "bad": BadRow, "skipped": Skipped}


def _for_json(value: object) -> object:
    """What stands for a value that JSON lacks. Bytes become a list, so that they are still refused as text."""
    return [] if isinstance(value, bytes) else str(value)


def _as_json(content: dict[str, Any]) -> str:
    values = {}
    for name, value in content.items():
        # A fraction that came from JSON knows how it was written, which `json.dumps` would forget.
        values[name] = str(value) if isinstance(value, float) else value
    return json.dumps(values, default=_for_json)


def _record(row: Row) -> dict[str, Any]:
    """A row as the copy stores it."""
    content = row.content
    if isinstance(content, BadRow):
        kind = "bad"
        text = str(content)
    elif isinstance(content, Skipped):
        kind = "skipped"
        text = content.why
    else:
        kind = "row"
        text = content if isinstance(content, str) else _as_json(content)
    # Bytes that did not decode are surrogates, and must still be found when the copy is read.
    return {"place": str(row.place), "kind": kind, "content": text.encode(errors="surrogatepass")}


def _write(path: Path, rows: Iterable[Row]) -> None:
    """Write rows in record batches, each about as large as a part of a plain file."""
    import pyarrow as pa

    schema = pa.schema({"place": pa.string(), "kind": pa.string(), "content": pa.binary()})
    with pa.ipc.new_file(str(path), schema) as writer:
        batch = []
        batch_bytes = 0
        for row in rows:
            record = _record(row)
            batch.append(record)
            batch_bytes += len(record["content"])
            if batch_bytes >= RANGE_BYTES:
                writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
                batch = []
                batch_bytes = 0
        if batch:
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))


@dataclass(frozen=True)
class Copy:
    """A shard whose parts are the file's record batches. `name` is that of what it was copied from."""

    name: str
    folder: Path

    @classmethod
    def of(cls, name: str, key: object, rows: Callable[[dict[str, Any]], Iterable[Row]]) -> "Copy":
        """The copy that `key` names.

        `rows` is called only if no process has made the copy yet. It may fill the dict that becomes `notes`.
        """

        def build(folder: Path) -> None:
            notes: dict[str, Any] = {}
            _write(folder / _FILE, rows(notes))
            (folder / _NOTES).write_text(json.dumps(notes))

        return cls(name, build_once(f"rows-{digest(key)}", build))

    @cached_property
    def notes(self) -> dict[str, Any]:
        """What the maker of the copy noted about it."""
        return json.loads((self.folder / _NOTES).read_text())

    @cached_property
    def _reader(self) -> Any:
        import pyarrow

        return pyarrow.ipc.open_file(pyarrow.OSFile(str(self.folder / _FILE)))

    @property
    def size(self) -> int:
        return (self.folder / _FILE).stat().st_size

    def fingerprint(self, thorough: bool) -> str:
        return self.folder.name

    def parts(self, settings: ReadSettings) -> range:
        return range(self._reader.num_record_batches)

    def part_rows(self, part: int, settings: ReadSettings) -> Iterator[Row]:
        columns = self._reader.get_batch(part).to_pydict()
        for place, kind, content in zip(columns["place"], columns["kind"], columns["content"], strict=True):
            text = content.decode(errors="surrogatepass")
            yield Row(place, _KINDS[kind](text))

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        for part in self.parts(settings):
            yield from self.part_rows(part, settings)
