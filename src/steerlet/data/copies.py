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

_FILE, _NOTES = "rows.arrow", "notes.json"
_KINDS: dict[str, Callable[[str], Any]] = {"row": str, "bad": BadRow, "skipped": Skipped}


def _spelled(row: Row) -> dict[str, Any]:
    content = row.content
    kind = "bad" if isinstance(content, BadRow) else "skipped" if isinstance(content, Skipped) else "row"
    if isinstance(content, dict):  # Bytes stay something that is refused as text.
        content = {name: str(value) if isinstance(value, float) else value for name, value in content.items()}
        content = json.dumps(content, default=lambda value: [] if isinstance(value, bytes) else str(value))
    text = content.why if isinstance(content, Skipped) else str(content)
    return {"place": str(row.place), "kind": kind, "content": text.encode(errors="surrogatepass")}


def _write(path: Path, rows: Iterable[Row]) -> None:
    import pyarrow as pa

    schema = pa.schema({"place": pa.string(), "kind": pa.string(), "content": pa.binary()})
    with pa.ipc.new_file(str(path), schema) as writer:
        batch, size = [], 0
        for row in map(_spelled, rows):
            batch.append(row)
            if (size := size + len(row["content"])) >= RANGE_BYTES:
                writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
                batch, size = [], 0
        if batch:
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))


@dataclass(frozen=True)
class Copy:
    """A shard whose parts are the file's record batches. `name` is that of what it was copied from."""

    name: str
    folder: Path

    @classmethod
    def of(cls, name: str, key: object, rows: Callable[[dict[str, Any]], Iterable[Row]]) -> "Copy":
        """`rows` is called only if no process has made the copy yet. It may fill the dict that becomes `notes`."""

        def build(folder: Path) -> None:
            notes: dict[str, Any] = {}
            _write(folder / _FILE, rows(notes))
            (folder / _NOTES).write_text(json.dumps(notes))

        return cls(name, build_once(f"rows-{digest(key)}", build))

    @cached_property
    def notes(self) -> dict[str, Any]:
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
        for place, kind, content in zip(*self._reader.get_batch(part).to_pydict().values(), strict=True):
            yield Row(place, _KINDS[kind](content.decode(errors="surrogatepass")))

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        return (row for part in self.parts(settings) for row in self.part_rows(part, settings))
