"""metrics.csv: a run's whole curve, over all restarts, with each step once."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from steerlet.errors import SteerletError
from steerlet.storage import write_text


class MetricsCsv(Logger):
    """A logger that appends each row to one CSV file, and adds columns as new metrics come."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = Path(path)
        self.columns = ["step"]

    @property
    def name(self) -> str:
        return "metrics"

    @property
    def version(self) -> int:
        return 0

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Nothing is written, since the settings are in config.yaml."""

    def _read(self) -> list[dict[str, str]]:
        """The file's rows. It also takes the file's columns as its own."""
        text = ""
        if self.path.exists():
            text = self.path.read_text("utf-8-sig", "replace")
        whole_lines = text[: text.rfind("\n") + 1]  # A kill may have cut the last line.
        reader = csv.DictReader(io.StringIO(whole_lines))
        self.columns = ["step"]
        self._add_columns(reader.fieldnames or [])
        return [row for row in reader if row.get("step") and row["step"].isdigit()]

    def _add_columns(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.columns:
                self.columns.append(name)

    def _lines(self, rows: list[dict[str, Any]]) -> str:
        out = io.StringIO()
        csv.DictWriter(out, self.columns, extrasaction="ignore", lineterminator="\n").writerows(rows)
        return out.getvalue()

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        header = {name: name for name in self.columns}
        write_text(self.path, self._lines([header, *rows]))

    @rank_zero_only
    def rewind(self, step: int, owes_validation: bool) -> None:
        """Drop the rows that a run which goes on from `step` will write again."""
        earlier_rows = []
        for row in self._read():
            row_step = int(row["step"])
            is_validated_again = row_step == step and owes_validation and row.get("val/loss")
            if row_step <= step and not is_validated_again:
                earlier_rows.append(row)
        self._rewrite(earlier_rows)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if any(name not in self.columns for name in metrics):
            rows = self._read()
            self._add_columns(metrics)
            self._rewrite(rows)
        self._append(self._lines([{"step": step, **metrics}]))

    @rank_zero_only
    def save(self) -> None:
        """Flush the file to disk. It is called before each checkpoint, so that the curve never lags behind one."""
        self._append("", sync=True)

    def _append(self, text: str, sync: bool = False) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(text)
                if sync:
                    os.fsync(file.fileno())
        except OSError as error:
            raise SteerletError(
                f"could not write {self.path}: {error.strerror}. The checkpoints are whole. "
                "Free some space, then run the same command again."
            ) from error
