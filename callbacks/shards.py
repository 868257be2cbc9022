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
_PARTS = ("state_dict", "optimizer_states")
_MODULES_OF_METADATA = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
_CLASSES_OF_METADATA = {"Metadata", "MetadataIndex", "StorageMeta", "_StorageInfo", "_MEM_FORMAT_ENCODING"}
_CLASSES_OF_METADATA |= {"TensorStorageMetadata", "TensorProperties", "ChunkStorageMetadata"}
_PLAIN_VALUES = {("torch", "Size"), ("torch", "float32"), ("torch", "bfloat16"), ("torch.serialization", "_get_layout")}


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of it."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _replace_tensors(tree: Any, change: Callable[[str, Tensor], Tensor], name: str) -> Any:
    if isinstance(tree, dict):
        return {key: _replace_tensors(value, change, f"{name}/{key}") for key, value in tree.items()}
    if isinstance(tree, list):
        return [_replace_tensors(value, change, f"{name}/{index}") for index, value in enumerate(tree)]
    return change(name, tree) if isinstance(tree, Tensor) else tree


def _checksum(path: Path) -> int:
    found = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            found = zlib.crc32(block, found)
    return found


def take_shards(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """Leave their shapes in it."""
    taken: dict[str, Tensor] = {}

    def take(name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        taken[name] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    checkpoint.update({part: _replace_tensors(checkpoint[part], take, part) for part in _PARTS if part in checkpoint})
    return taken


def write_shards(tensors: dict[str, Tensor], beside: Path, step: int) -> dict[str, Any]:
    """On all ranks together. It gives the checkpoint's entry."""
    names = [f"step-{step}-{secrets.token_hex(4)}"]
    dist.broadcast_object_list(names)
    folder = beside.parent / SHARDS / names[0]
    try:  # Copying ahead would pin host memory.
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0))
    except dcp.CheckpointException as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise SteerletError(
            f"could not write {folder}: {first_line(next(iter(error.failures.values()))[0])}. What was saved before "
            "is whole. Free some space or fix the folder's permissions, then run the same command again."
        ) from error
    rank, every = dist.get_rank(), [dict[str, int]()] * dist.get_world_size()
    own = [*folder.glob(f"__{rank}_*"), *([] if rank else [folder / ".metadata"])]
    dist.all_gather_object(every, {path.name: _checksum(path) for path in own})
    if not rank:
        sync(folder.parent)
    return {"folder": folder.name, "checksums": {name: value for one in every for name, value in one.items()}}


def _folder(checkpoint: dict[str, Any], path: Path) -> Path:
    return path.parent / SHARDS / Path(checkpoint[SHARDS]["folder"]).name


def damaged_shard(checkpoint: dict[str, Any], path: Path) -> Path | None:
    """One that is missing or has changed."""
    for name, checksum in checkpoint.get(SHARDS, {}).get("checksums", {}).items():
        if not (file := _folder(checkpoint, path) / Path(name).name).is_file() or _checksum(file) != checksum:
            return file
    return None


def remove_shards(beside: Path, but: Collection[str]) -> None:
    for folder in (beside.parent / SHARDS).glob("step-*"):
        if folder.name not in but:
            shutil.rmtree(folder, ignore_errors=True)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):  # Where it was written, which is of no use.
            return lambda *_: ""
        if (module, name) in _PLAIN_VALUES or (module in _MODULES_OF_METADATA and name in _CLASSES_OF_METADATA):
            return getattr(importlib.import_module(module), name)
        raise SteerletError(f"the index of a checkpoint's shards asks for {module}.{name}, so it is not read.")


class _Reader(dcp.FileSystemReader):
    """torch's own unpickles anything that the index asks for."""

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()


def read_shards(
    checkpoint: dict[str, Any], path: Path, mesh: DeviceMesh | None = None, parts: Iterable[str] = _PARTS
) -> dict[str, Any]:
    """The checkpoint with its tensors: this rank's shards of them on `mesh`, or else whole on the host."""
    wanted: dict[str, Tensor] = {}

    def allocate(name: str, tensor: Tensor) -> Tensor:
        if tensor.is_meta and mesh is not None:
            wanted[name] = empty(tensor.shape, dtype=tensor.dtype, device_mesh=mesh, placements=[Shard(0)])
        elif tensor.is_meta:
            wanted[name] = torch.empty_like(tensor, device="cpu")
        return wanted.get(name, tensor)

    if SHARDS not in checkpoint:
        return checkpoint
    filled = {part: _replace_tensors(checkpoint[part], allocate, part) for part in parts if part in checkpoint}
    reader = _Reader(_folder(checkpoint, path))
    reader.read_metadata()  # torch would wrap a refusal in an error of its own.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # Each rank reads by itself.
        dcp.load(wanted, storage_reader=reader, no_dist=True)
    return {**{key: value for key, value in checkpoint.items() if key != SHARDS}, **filled}
