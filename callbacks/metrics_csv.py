"""metrics.csv: a run's whole curve, over all restarts, with each step once."""

import csv
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from steerlet.errors import SteerletError
from steerlet.storage import write_text


class MetricsCsv(Logger):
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
        """They are in config.yaml."""

    def _read(self) -> list[dict[str, str]]:
        text = self.path.read_text("utf-8-sig", "replace") if self.path.exists() else ""
        reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))  # A kill may have cut the last line.
        self.columns = list(dict.fromkeys(["step", *(reader.fieldnames or [])]))
        return [row for row in reader if (row.get("step") or "").isdigit()]

    def _lines(self, rows: list[dict[str, Any]]) -> str:
        out = io.StringIO()
        csv.DictWriter(out, self.columns, extrasaction="ignore", lineterminator="\n").writerows(rows)
        return out.getvalue()

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        write_text(self.path, self._lines([{name: name for name in self.columns}, *rows]))

    @rank_zero_only
    def rewind(self, step: int, owes_validation: bool) -> None:
        """Drop the rows that a run which goes on from `step` will write again."""

        def stays(row: dict[str, str]) -> bool:
            is_owed = owes_validation and row.get("val/loss")
            return int(row["step"]) < step or (int(row["step"]) == step and not is_owed)

        self._rewrite([row for row in self._read() if stays(row)])

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if any(name not in self.columns for name in metrics):
            rows = self._read()
            self.columns += [name for name in metrics if name not in self.columns]
            self._rewrite(rows)
        self._append(self._lines([{"step": step, **metrics}]))

    @rank_zero_only
    def save(self) -> None:
        """Called before each checkpoint, so that the curve on disk never lags behind one."""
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
