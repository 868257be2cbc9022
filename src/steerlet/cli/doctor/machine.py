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
from typing import Any, TypeVar

import psutil
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy

import steerlet
from steerlet.callbacks.run_folder import RunFolder
from steerlet.cli.doctor.memory import gigabytes
from steerlet.console import counted
from steerlet.errors import SteerletError, UserError
from steerlet.storage import cache_root, write_text

_PACKAGES = ("transformers", "lightning", "datasets", "accelerate", "peft", "wandb")
# A network filesystem may take so long to show one node what another has made.
_SECONDS_TO_APPEAR = 10
_VALUES_IN_THE_SUM = 2**20

T = TypeVar("T")


def from_all_ranks(value: T) -> list[T]:
    """Each rank's value, in the ranks' order. Before they are connected, only this one's."""
    if not torch.distributed.is_initialized():
        return [value]
    values: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def versions() -> str:
    """The versions of the software, and the platform."""
    software = [f"steerlet {steerlet.__version__}", f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            software.append(f"{name} {version(name)}")
    cuda = "no CUDA"
    if torch.version.cuda:
        cuda = f"CUDA {torch.version.cuda}, {counted(torch.cuda.device_count(), 'GPUs')}"
    return f"{', '.join(software)}\n{platform.platform()}, {cuda}"


def launch(trainer: Trainer) -> str:
    """The nodes, ranks and precision that the settings ask for, and whether they leave GPUs idle."""
    line = f"{counted(trainer.num_nodes, 'nodes')} with {counted(trainer.num_devices, 'ranks')}, {trainer.precision}"
    cards = torch.cuda.device_count()
    cards_in_use = trainer.num_devices if trainer.strategy.root_device.type == "cuda" else 0
    if cards > cards_in_use:
        line += f". It leaves some of this node's {cards} GPUs idle: --config ddp uses all."
    return line


def ranks(strategy: Strategy) -> str:
    """Connect the ranks, and list those that answer, which need not be those that were asked for."""
    strategy.setup_environment()
    device = strategy.root_device
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = counted(torch.get_num_threads(), "threads")
    places = from_all_ranks(f"{socket.gethostname()}, {device}, {hardware}")
    if device.type == "cuda" and len(set(places)) < len(places):
        raise UserError("two ranks have the same GPU. Start as many ranks on a node as it has GPUs.")
    return "\n".join(f"rank {rank}: {place}" for rank, place in enumerate(places))


def collective(strategy: Strategy) -> str:
    """Check that a sum over the ranks comes out right."""
    if not torch.distributed.is_initialized():
        return "None is needed without --config ddp."
    count = torch.distributed.get_world_size()
    values = torch.full((_VALUES_IN_THE_SUM,), torch.distributed.get_rank() + 1.0, device=strategy.root_device)
    torch.distributed.all_reduce(values)
    expected = count * (count + 1) / 2  # 1 + 2 + … + count
    if not bool((values == expected).all()):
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
    """A temporary folder in `folder`, or in its nearest parent that exists."""
    candidates = [folder.absolute(), *folder.absolute().parents]
    home = next(path for path in candidates if os.path.lexists(path))
    try:
        return tempfile.TemporaryDirectory(prefix=".steerlet-doctor-", dir=home, ignore_cleanup_errors=True)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}. {cure}") from error


def shared_scratch(run_dir: Path, cleanup: ExitStack) -> Path:
    """A folder that the first rank makes beside the run's, and that every rank must find."""
    name_or_error: str | UserError = ""
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        try:
            name_or_error = cleanup.enter_context(_scratch(run_dir, "Give another --run_dir."))
        except UserError as error:
            name_or_error = error
    name_or_error = from_all_ranks(name_or_error)[0]
    if isinstance(name_or_error, UserError):
        raise name_or_error
    scratch = Path(name_or_error)
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not scratch.is_dir():
        if time.monotonic() > deadline:
            raise UserError(f"{run_dir} is not the same folder on every node. Put it on a shared filesystem.")
        time.sleep(0.2)
    return scratch


def room(run_dir: Path, scratch: Path, needed: int | None) -> str:
    """Check that a run's folder can be locked and written in `scratch`, and that the disk has the `needed` bytes."""
    folder = RunFolder(Path(tempfile.mkdtemp(dir=scratch)))
    folder.lock()
    write_text(folder.config, "")
    folder.unlock()
    free = shutil.disk_usage(scratch).free
    # A run that goes on already has part of what it needs.
    in_checkpoints = sum(path.stat().st_size for path in run_dir.glob("checkpoints/**/*"))
    if needed and free + in_checkpoints < needed:
        raise UserError(
            f"{run_dir} has {gigabytes(free)} free, and the run needs about {gigabytes(needed)}. "
            "Free some space, or give another --run_dir."
        )
    wanted = f", and the run needs about {gigabytes(needed)} while it saves" if needed else ""
    return f"{run_dir} can be written and locked. It has {gigabytes(free)} free{wanted}."


def cache() -> str:
    """Check that the cache can be written."""
    with _scratch(cache_root(), "Set STEERLET_CACHE to another folder.") as scratch:
        return f"{cache_root()} can be written. It has {gigabytes(shutil.disk_usage(scratch).free)} free."
