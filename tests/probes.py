"""Callbacks that tests add with --trainer.callbacks, to watch a run or to disturb it at an exact moment."""

import json
import os
import resource
import socket
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch.distributed.tensor import DTensor


def callbacks(**probes):
    listed = [{"class_path": f"probes.{name}", "init_args": args} for name, args in probes.items()]
    return {"trainer.callbacks": json.dumps(listed, default=str)}


class Signal(Callback):
    """Signals its own process while the step after `step` is under way, or in the validation of `step`."""

    def __init__(self, step: int, signum: int = 15, in_validation: bool = False, rank: int = 0):
        self.step, self.signum, self.in_validation, self.rank = step, signum, in_validation, rank

    def _send(self, trainer, in_validation):
        if (trainer.global_step, in_validation, trainer.global_rank) == (self.step, self.in_validation, self.rank):
            os.kill(os.getpid(), self.signum)

    def on_train_batch_start(self, trainer, *_):
        self._send(trainer, False)

    def on_validation_batch_start(self, trainer, *_):
        self._send(trainer, True)


class SignalAtStart(Callback):
    def on_fit_start(self, *_):
        os.kill(os.getpid(), 15)


class Outage(Callback):
    """At the `calls`th call of `hook` in `step`, one rank loses its sampling server, and the first gets SIGTERM.

    The server then refuses connections, or takes them and `hangs`.
    """

    def __init__(self, hook: str, step: int, calls: int = 1, rank: int = 0, hangs: bool = False):
        self.step, self.calls, self.rank, self.hangs = step, calls, rank, hangs
        self.socket = socket.socket()
        setattr(self, hook, self._count)

    def _count(self, trainer, module, *_):
        if trainer.global_step != self.step:
            return
        self.calls -= 1
        if self.calls == 0 and trainer.global_rank == self.rank:
            self._lose_server(trainer, module)
        if self.calls == 0 and trainer.is_global_zero:
            os.kill(os.getpid(), 15)

    def _lose_server(self, trainer, module):
        self.socket.bind(("127.0.0.1", 0))
        if self.hangs:
            self.socket.listen()
        module.generation_callback.teardown(trainer, module, "fit")  # It forgets what it has asked for ahead.
        module.generation_callback.server = f"http://127.0.0.1:{self.socket.getsockname()[1]}/v1"


class Hold(Callback):
    """After `step`, creates `path` and waits until the test deletes it."""

    def __init__(self, step: int, path: str):
        self.step, self.path, self.has_held = step, Path(path), False

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step and trainer.is_global_zero and not self.has_held:
            self.has_held = True
            self.path.touch()
            while self.path.exists():
                time.sleep(0.01)


class Record(Callback):
    """Appends each batch to a file for its rank."""

    def __init__(self, folder: str):
        self.folder = Path(folder)

    def _write(self, trainer, kind, batch):
        with (self.folder / f"{kind}-{trainer.global_rank}.jsonl").open("a") as file:
            file.write(json.dumps({"step": trainer.global_step, **batch}) + "\n")

    def on_train_batch_start(self, trainer, module, batch, _):
        self._write(trainer, "train", batch)

    def on_validation_batch_start(self, trainer, module, batch, *_):
        self._write(trainer, "val", batch)


def recorded(folder, kind="train"):
    files = sorted(folder.glob(f"{kind}-*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


class Poison(Callback):
    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == self.step:
            module.network.projection.bias.data.fill_(float("nan"))


class FillDisk(Callback):
    """From `step` on, the kernel refuses to let any file grow past 20 KB."""

    def __init__(self, step: int):
        self.step, self.before = step, resource.getrlimit(resource.RLIMIT_FSIZE)

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, self.before[1]))

    def on_exception(self, *_):
        resource.setrlimit(resource.RLIMIT_FSIZE, self.before)


class Keep(Callback):
    """Hands the test the live objects of a run in its own process."""

    trainer = None
    modes = None

    def on_train_batch_start(self, trainer, module, *_):
        Keep.trainer = trainer
        Keep.modes = ({m.training for m in module.network.modules()}, {m.training for m in module.lm.model.modules()})


class KeptWeights(Callback):
    """Writes how many matrices of `shape`, or of its transpose, autograd holds as the backward pass begins."""

    def __init__(self, shape: list[int], path: str):
        self.shape, self.path = sorted(shape), Path(path)

    def on_train_batch_start(self, *_):
        self.saved = []
        self.hooks = torch.autograd.graph.saved_tensors_hooks(self._note, lambda tensor: tensor)
        self.hooks.__enter__()

    def _note(self, tensor):
        if sorted(tensor.shape) == self.shape:
            self.saved.append(tensor)
        return tensor

    def on_before_backward(self, *_):
        self.hooks.__exit__()
        held = [tensor for tensor in self.saved if tensor.untyped_storage().nbytes()]  # FSDP frees by resizing to 0.
        self.path.write_text(f"{len(held)} of {len(self.saved)}")


def _bytes_by_address(tensors):
    """The memory that the tensors lie in on this rank. Views of one storage count once."""
    local = [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in local}


class Allocated(Callback):
    """Writes the bytes that the first rank really holds in the last step, as JSON."""

    def __init__(self, path: str):
        self.path = Path(path)
        self.bytes = {}

    def on_train_batch_start(self, *_):
        self.saved = []
        self.hooks = torch.autograd.graph.saved_tensors_hooks(self._note, lambda tensor: tensor)
        self.hooks.__enter__()

    def _note(self, tensor):
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, torch.nn.Parameter):
            self.saved.append(tensor)
        return tensor

    def on_before_backward(self, *_):
        self.hooks.__exit__()
        self.bytes["activations"] = sum(_bytes_by_address(self.saved).values())

    def on_before_optimizer_step(self, trainer, module, optimizer):
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        tensors = [parameter.grad for parameter in trained if parameter.grad is not None]
        for state in optimizer.state.values():
            tensors.extend(state.values())
        buckets = []
        if isinstance(trainer.model, torch.nn.parallel.DistributedDataParallel):
            buckets = [bucket.buffer() for bucket in trainer.model.reducer._get_zeros_like_grad_buckets()]
        self.bytes["weights"] = sum(_bytes_by_address(trained).values())
        self.bytes["gradients and optimiser"] = sum(_bytes_by_address(tensors + buckets).values())
        if trainer.is_global_zero:
            self.path.write_text(json.dumps(self.bytes))
