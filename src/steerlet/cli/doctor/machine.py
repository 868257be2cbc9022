"""What `doctor` asks of the machine: its software, ranks, devices and folders. Each check gives its line."""

import os
import platform
import shutil
import socket
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch import Trainer

import steerlet
from steerlet.callbacks.run_folder import RunFolder
from steerlet.cli.doctor.memory import gigabytes
from steerlet.console import counted
from steerlet.errors import SteerletError, UserError
from steerlet.storage import cache_root, write_text

_PACKAGES = ("transformers", "lightning", "datasets", "accelerate", "peft", "wandb")
_SECONDS_TO_APPEAR = 10


def from_all_ranks(value: Any) -> list[Any]:
    if not torch.distributed.is_initialized():
        return [value]
    found = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(found, value)
    return found


def versions() -> str:
    found = [f"steerlet {steerlet.__version__}", f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    cuda = (
        f"CUDA {torch.version.cuda}, {counted(torch.cuda.device_count(), 'GPUs')}" if torch.version.cuda else "no CUDA"
    )
    return f"{', '.join(found)}\n{platform.platform()}, {cuda}"


def launch(trainer: Trainer) -> str:
    told = f"{counted(trainer.num_nodes, 'nodes')} with {counted(trainer.num_devices, 'ranks')}, {trainer.precision}"
    cards = torch.cuda.device_count()
    is_idle = cards > (trainer.num_devices if trainer.strategy.root_device.type == "cuda" else 0)
    return told + (f". It leaves some of this node's {cards} GPUs idle: --config ddp uses all." if is_idle else "")


def ranks(strategy: Any) -> str:
    """Those that answer, which need not be those that were asked for."""
    strategy.setup_environment()
    device = strategy.root_device
    name = f"{device}, {counted(torch.get_num_threads(), 'threads')}"
    if device.type == "cuda":
        name = f"{device}, {torch.cuda.get_device_name(device)}"
    found = from_all_ranks((socket.gethostname(), name))
    if device.type == "cuda" and len(set(found)) < len(found):
        raise UserError("two ranks have the same GPU. Start as many ranks on a node as it has GPUs.")
    return "\n".join(f"rank {rank}: {host}, {name}" for rank, (host, name) in enumerate(found))


def collective(strategy: Any) -> str:
    if not torch.distributed.is_initialized():
        return "None is needed without --config ddp."
    count, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    values = torch.full((2**20,), rank + 1.0, device=strategy.root_device)
    torch.distributed.all_reduce(values)
    if not bool((values == count * (count + 1) / 2).all()):
        raise SteerletError(
            "a sum over the ranks came out wrong. Try NCCL_P2P_DISABLE=1, and tell the cluster's admins."
        )
    return f"A sum over {counted(count, 'ranks')} is right, by {torch.distributed.get_backend()}."


def capacity(trainer: Trainer) -> int:
    """The bytes of memory that one rank has."""
    device = trainer.strategy.root_device
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // trainer.num_devices


def _scratch(folder: Path, cure: str) -> tempfile.TemporaryDirectory[str]:
    """In `folder`, or where it would be made."""
    home = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    try:
        return tempfile.TemporaryDirectory(prefix=".steerlet-doctor-", dir=home, ignore_cleanup_errors=True)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}. {cure}") from error


def shared_scratch(run_dir: Path, cleanup: ExitStack) -> Path:
    """A folder that the first rank makes beside the run's, and that every rank must find."""
    made: str | UserError | None = None
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        try:
            made = cleanup.enter_context(_scratch(run_dir, "Give another --run_dir."))
        except UserError as error:
            made = error
    if isinstance(made := from_all_ranks(made)[0], UserError):
        raise made
    scratch, deadline = Path(str(made)), time.monotonic() + _SECONDS_TO_APPEAR
    while not scratch.is_dir():
        if time.monotonic() > deadline:
            raise UserError(f"{run_dir} is not the same folder on every node. Put it on a shared filesystem.")
        time.sleep(0.2)
    return scratch


def room(run_dir: Path, scratch: Path, needed: int | None) -> str:
    folder = RunFolder(Path(tempfile.mkdtemp(dir=scratch)))
    folder.lock()
    write_text(folder.config, "")
    folder.unlock()
    free = shutil.disk_usage(scratch).free
    held = sum(path.stat().st_size for path in run_dir.glob("checkpoints/**/*"))
    if needed and free + held < needed:
        raise UserError(
            f"{run_dir} has {gigabytes(free)} free, and the run needs about {gigabytes(needed)}. "
            "Free some space, or give another --run_dir."
        )
    wanted = f", and the run needs about {gigabytes(needed)} while it saves" if needed else ""
    return f"{run_dir} can be written and locked. It has {gigabytes(free)} free{wanted}."


def cache() -> str:
    with _scratch(cache_root(), "Set STEERLET_CACHE to another folder.") as scratch:
        return f"{cache_root()} can be written. It has {gigabytes(shutil.disk_usage(scratch).free)} free."
