"""The sharded tensors of an FSDP checkpoint, in torch's distributed format.

The checkpoint stays one file, which is replaced in one step. In place of each sharded tensor it has one with no data,
and it names the folder under shards/ that holds them. That folder is whole before the file is written, and is never
written again, so a kill can spoil nothing.
"""

import importlib
import pickle
import secrets
import shutil
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, empty

from steerlet.errors import SteerletError, first_line
from steerlet.storage import sync

#: The checkpoint's entry that names its folder of shards, with each file's checksum. It is also where they lie.
SHARDS = "shards"
# The checkpoint's entries that hold sharded tensors
_PARTS = ("state_dict", "optimizer_states")
_BLOCK_BYTES = 2**24
# All that the shards' index, which torch pickles, may ask for
_MODULES_OF_METADATA = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
_CLASSES_OF_METADATA = {
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "_StorageInfo",
    "_MEM_FORMAT_ENCODING",
    "TensorStorageMetadata",
    "TensorProperties",
    "ChunkStorageMetadata",
}
_PLAIN_VALUES = {("torch", "Size"), ("torch", "float32"), ("torch", "bfloat16"), ("torch.serialization", "_get_layout")}


def local_part(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds: its shard, or all of it."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _replace_tensors(tree: Any, change: Callable[[str, Tensor], Tensor], name: str) -> Any:
    """A copy of nested dicts and lists, with `change(path, tensor)` for each tensor. `name` is the root's path."""
    if isinstance(tree, dict):
        return {key: _replace_tensors(value, change, f"{name}/{key}") for key, value in tree.items()}
    if isinstance(tree, list):
        return [_replace_tensors(value, change, f"{name}/{index}") for index, value in enumerate(tree)]
    return change(name, tree) if isinstance(tree, Tensor) else tree


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for block in iter(partial(file.read, _BLOCK_BYTES), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


def take_shards(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """Take the sharded tensors out of a checkpoint, by their paths in it, and leave tensors with no data there."""
    taken: dict[str, Tensor] = {}

    def take(name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        taken[name] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    for part in _PARTS:
        if part in checkpoint:
            checkpoint[part] = _replace_tensors(checkpoint[part], take, part)
    return taken


def _checksums_of_all_ranks(folder: Path) -> dict[str, int]:
    """The checksum of each file in a folder of shards, by its name. Each rank reads the files that it wrote."""
    rank = dist.get_rank()
    files = list(folder.glob(f"__{rank}_*"))
    if rank == 0:
        files.append(folder / ".metadata")
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, {file.name: _checksum(file) for file in files})
    checksums = {}
    for of_rank in by_rank:
        checksums.update(of_rank)
    return checksums


def write_shards(tensors: dict[str, Tensor], beside: Path, step: int) -> dict[str, Any]:
    """Write a new folder of shards `beside` a checkpoint, and return the entry that names it. All ranks call it."""
    names = [f"step-{step}-{secrets.token_hex(4)}"]
    dist.broadcast_object_list(names)  # All take the first rank's name.
    folder = beside.parent / SHARDS / names[0]
    try:  # Copying ahead would pin host memory.
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0))
    except dcp.CheckpointException as error:
        shutil.rmtree(folder, ignore_errors=True)
        first_failure, _ = next(iter(error.failures.values()))
        raise SteerletError(
            f"could not write {folder}: {first_line(first_failure)}. What was saved before "
            "is whole. Free some space or fix the folder's permissions, then run the same command again."
        ) from error
    checksums = _checksums_of_all_ranks(folder)
    if dist.get_rank() == 0:
        sync(folder.parent)
    return {"folder": folder.name, "checksums": checksums}


def _folder(checkpoint: dict[str, Any], path: Path) -> Path:
    """The folder of a checkpoint's shards. Only the last part of the stored name counts, so it lies under shards/."""
    return path.parent / SHARDS / Path(checkpoint[SHARDS]["folder"]).name


def damaged_shard(checkpoint: dict[str, Any], path: Path) -> Path | None:
    """The first file of a checkpoint's shards that is missing or has changed, if there is one."""
    checksums = checkpoint.get(SHARDS, {}).get("checksums", {})
    for name, checksum in checksums.items():
        file = _folder(checkpoint, path) / Path(name).name
        if not file.is_file() or _checksum(file) != checksum:
            return file
    return None


def remove_shards(beside: Path, but: Collection[str]) -> None:
    """Delete the folders of shards `beside` a checkpoint, `but` for those with these names."""
    for folder in (beside.parent / SHARDS).glob("step-*"):
        if folder.name not in but:
            shutil.rmtree(folder, ignore_errors=True)


class _MetadataUnpickler(pickle.Unpickler):
    """An unpickler that builds only the classes of the shards' index."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):  # Where it was written, which is of no use.
            return lambda *_: ""
        if (module, name) in _PLAIN_VALUES or (module in _MODULES_OF_METADATA and name in _CLASSES_OF_METADATA):
            return getattr(importlib.import_module(module), name)
        raise SteerletError(f"the index of a checkpoint's shards asks for {module}.{name}, so it is not read.")


class _Reader(dcp.FileSystemReader):
    """A reader of shards with a safe unpickler. torch's own unpickles anything that the index asks for."""

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()


def read_shards(
    checkpoint: dict[str, Any], path: Path, mesh: DeviceMesh | None = None, parts: Iterable[str] = _PARTS
) -> dict[str, Any]:
    """The checkpoint with its tensors: this rank's shards of them on `mesh`, or else whole on the host."""
    if SHARDS not in checkpoint:
        return checkpoint
    allocated: dict[str, Tensor] = {}

    def allocate(name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        if mesh is None:
            allocated[name] = torch.empty_like(tensor, device="cpu")
        else:
            allocated[name] = empty(tensor.shape, dtype=tensor.dtype, device_mesh=mesh, placements=[Shard(0)])
        return allocated[name]

    filled = dict(checkpoint)
    del filled[SHARDS]
    for part in parts:
        if part in checkpoint:
            filled[part] = _replace_tensors(checkpoint[part], allocate, part)
    reader = _Reader(_folder(checkpoint, path))
    reader.read_metadata()  # torch would wrap a refusal in an error of its own.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # Each rank reads by itself.
        dcp.load(allocated, storage_reader=reader, no_dist=True)  # It fills them in place.
    return filled
