"""A run's folder: its files, its lock, and which checkpoint a start goes on from."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from steerlet.callbacks.checkpoint_files import HEADER, DamagedCheckpoint, load_checked
from steerlet.configs import CONFIG_HEADING
from steerlet.console import notice
from steerlet.errors import UserError
from steerlet.exports.export import WEIGHTS
from steerlet.storage import MANIFEST

# Long enough for a job that was just killed to be gone.
_LOCK_WAIT_SECONDS = 3


@dataclass(frozen=True)
class Saved:
    """A checkpoint that has been checked, without its tensors."""

    path: Path
    step: int
    epoch: int
    header: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Saved":
        checkpoint = load_checked(path)
        return cls(path, checkpoint["global_step"], checkpoint["epoch"], checkpoint[HEADER])


class RunFolder:
    """The paths of a run's files, its lock, and the choice among its checkpoints."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.csv"
        self.results = self.path / "results.json"
        self.export = self.path / "export"
        self.wandb_id = self.path / "wandb_id.txt"
        checkpoints = self.path / "checkpoints"
        self.last = checkpoints / "last.ckpt"
        self.previous = checkpoints / "previous.ckpt"
        self.best = checkpoints / "best.ckpt"
        self.superseded_best = checkpoints / "superseded_best.ckpt"
        #: The checkpoints that have been found damaged
        self.damaged: list[Path] = []
        self._lock = FileLock(self.path / ".lock", timeout=_LOCK_WAIT_SECONDS)

    def __fspath__(self) -> str:
        return str(self.path)

    def has_export(self) -> bool:
        return (self.export / MANIFEST).exists() and (self.export / WEIGHTS).exists()

    def lock(self) -> None:
        """Hold the folder until `unlock`, or until this process ends in any way."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self._lock.is_locked:
                self._lock.acquire()
        except Timeout:
            raise UserError(f"another job is training in {self.path}. Stop it, or give another --run_dir.") from None
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error.strerror}. Give another --run_dir.") from error

    def unlock(self) -> None:
        self._lock.release(force=True)

    def _first_whole(self, *paths: Path) -> Saved | None:
        for path in paths:
            if path.exists() and path not in self.damaged:
                try:
                    return Saved.read(path)
                except DamagedCheckpoint:
                    self.damaged.append(path)
        return None

    def latest(self) -> Saved | None:
        """The newest checkpoint that is whole. A fall back to an older one is told."""
        saved = self._first_whole(self.last, self.previous, self.best)
        if saved and saved.path != self.last:
            problem = "is damaged" if self.last in self.damaged else "is missing"
            notice(f"{self.last} {problem}. Falling back to {saved.path.name}, from step {saved.step}.")
        return saved

    def best_saved(self) -> Saved | None:
        return self._first_whole(self.best)

    def check_is_free(self) -> None:
        """Refuse to start anew in a folder with no usable checkpoint, if that would overwrite anything of value."""
        if self.damaged:
            raise UserError(
                f"every checkpoint in {self.last.parent} is damaged. Restore one, or give another --run_dir."
            )
        is_ours = self.config.is_file() and self.config.read_bytes().startswith(CONFIG_HEADING.encode())
        protected = [self.results, self.export]
        if not is_ours:
            protected += [self.config, self.metrics]
        for path in protected:
            if path.exists():
                raise UserError(
                    f"{self.path} has no checkpoint to go on from, and a new run would overwrite its {path.name}. "
                    "Give another --run_dir."
                )

    def set_damaged_aside(self) -> None:
        """Rename the damaged checkpoints, or the next save would keep one as the fallback."""
        while self.damaged:
            path = self.damaged.pop()
            path.replace(path.with_suffix(".damaged"))

    def read_results(self) -> dict[str, Any] | None:
        """The content of results.json, or None if that is missing or unreadable."""
        try:
            results = json.loads(self.results.read_bytes())
        except (OSError, ValueError):
            return None
        return results if isinstance(results, dict) else None
