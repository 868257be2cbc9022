"""Checkpoint files: written atomically, checked before use, and never unpickled."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO
from torch.distributed.device_mesh import DeviceMesh

from steerlet.callbacks.shards import damaged_shard, read_shards
from steerlet.errors import UserError, first_line
from steerlet.migrations import migrate_checkpoint
from steerlet.storage import replacing

FORMAT_VERSION = 2
#: The checkpoint's entry that holds the format version, the settings and the fingerprints.
HEADER = "steerlet"


class DamagedCheckpoint(UserError):
    """A checkpoint that cannot be trusted. A resume falls back to an older one."""


def load_checkpoint(path: Path) -> dict[str, Any]:
    """A checkpoint, migrated to today's format. Its tensors are memory-mapped, so its header costs little to read."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = checkpoint[HEADER]["format_version"]
    except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
        raise UserError(f"the checkpoint {path} cannot be opened: {error.strerror}. Check the path.") from error
    except OSError as error:
        raise DamagedCheckpoint(f"{path} is damaged ({first_line(error)}).") from error
    except Exception as error:  # Damage shows up as almost any kind.
        raise DamagedCheckpoint(f"{path} is damaged, or is no steerlet checkpoint.") from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, from a newer steerlet. Upgrade steerlet.")
    migrate_checkpoint(checkpoint)
    return checkpoint


def load_checked(path: Path) -> dict[str, Any]:
    """A checkpoint whose checksums, and those of its shards, have been verified.

    torch writes a CRC for every tensor but never reads it, so a flipped bit would load in silence.
    """
    checkpoint = load_checkpoint(path)
    try:
        with zipfile.ZipFile(path) as archive:
            is_whole = archive.testzip() is None
    except Exception:  # Damage shows up as almost any kind.
        is_whole = False
    if not is_whole:
        raise DamagedCheckpoint(f"{path} is damaged: a checksum does not match.")
    shard = damaged_shard(checkpoint, path)
    if shard:
        raise DamagedCheckpoint(f"{path} needs {shard}, which is missing or damaged. Copy shards/ with a checkpoint.")
    return checkpoint


class AtomicCheckpointIO(CheckpointIO):
    """Writes a checkpoint whole or not at all. Lightning's own stages it on another filesystem, and hides errors."""

    #: Where sharded tensors are loaded to. With none they are loaded whole.
    mesh: DeviceMesh | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """`storage_options` may give `keep_old_as`, a path to which the file that is replaced moves."""
        keep_old_as = storage_options.get("keep_old_as") if storage_options else None
        with replacing(Path(path), keep_old_as) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        # Not mapped: the optimiser would keep the file's pages as its state.
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        return read_shards(checkpoint, Path(path), self.mesh)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
