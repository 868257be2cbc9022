"""What every trainable thing shares: its optimiser and schedule, and checkpoints without frozen weights."""

import math
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from io import BytesIO
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import nn
from torch.distributed.tensor import DTensor

from steerlet import api  # noqa: F401  It makes the built-in kinds of guide known.
from steerlet.callbacks.checkpoint_files import load_checked
from steerlet.callbacks.curves import step_metrics
from steerlet.callbacks.shards import SHARDS, read_shards
from steerlet.errors import UserError, require_at_least
from steerlet.evaluation.held_out import HeldOut
from steerlet.evaluation.report import Report
from steerlet.lightning_modules.sharding import Sharding
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.identity import Fingerprint
from steerlet.lm.loading import Model, frozen_lm, mapped_lm, name_of_model
from steerlet.lm.variants import in_precision
from steerlet.migrations import migrate_checkpoint, migrate_lora
from steerlet.models.adapters import has_adapter, scales_fingerprint
from steerlet.models.devices import multiplies_in_bf16
from steerlet.models.names import commit_of, split_revision
from steerlet.models.pretrained import weights_fingerprint
from steerlet.models.settings import Precision
from steerlet.tokenization.tokens import Tokens

__all__ = ["FrozenLmModule", "GuideModule", "HeldOut"]

Schedule = Literal["cosine", "linear", "constant"]
#: The keywords of a module that a run sets by itself
PLACING = ("load_on", "has_server")
_LR_MULTIPLIER_OF_NEW_PARAMETERS = 10
_LARGE_LM = 20_000_000  # In bf16, a smaller one would spend on casts what its products save.


def rate_factor(step: int, warmup_steps: int, total_steps: int | None, schedule: Schedule) -> float:
    """The share of the peak rate at `step`, counted from 0. No step has a rate of 0."""
    warmup = min(warmup_steps, total_steps // 2) if total_steps else warmup_steps
    if step < warmup:
        return (step + 1) / (warmup + 1)
    if schedule == "constant" or total_steps is None:
        return 1.0
    done = min((step - warmup) / (total_steps - warmup), 1.0)
    return 1 - done if schedule == "linear" else (1 + math.cos(math.pi * done)) / 2


def parts_of_lm(fingerprint: Fingerprint) -> dict[str, str]:
    """An LM's fingerprint, under the names by which a checkpoint's header and a refusal to resume know its parts."""
    parts = {"LM": fingerprint["weights"]}
    for part, value in fingerprint.items():
        if part not in ("weights", "tokenizer"):
            parts[f"LM's {part}"] = value
    return parts


def _plain(value: Any) -> Any:
    """As a checkpoint can hold it, which is loaded with no unpickling. A live model is named."""
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return str(value) if isinstance(value, os.PathLike) else name_of_model(value)


class GuideModule(LightningModule):
    """What is trained. It works under any Trainer, and `load_from_checkpoint` needs no data.

    `training_step` returns the loss and whatever else should be logged; `tokens` in it counts tokens trained on.
    `validation_step` updates `held_out`, whose metrics must include `loss`.

    The learning rate is a function of the step and of today's settings, with no scheduler state. That is why a changed
    rate or length takes effect on a resume.
    """

    tokens: Tokens
    held_out: HeldOut
    #: The rate when none is given.
    default_lr = 1e-4
    #: The command that uses its guide, with {} for the run's folder.
    usage = 'generate --guide {} --prompt "Some text"'
    #: Whether it logs through Lightning. `Curves` turns that off, and logs in its place.
    logs_itself = True
    #: Whether the run leaves the precision of training to it.
    picks_precision = False
    #: Whether it may train under FSDP. Each rank must then make the same passes, and use its weights only in its steps.
    can_be_sharded = False
    _sharding: Sharding | None = None

    def __init__(
        self,
        lr: float | None = None,
        schedule: Schedule = "cosine",
        warmup_steps: int = 20,
        weight_decay: float = 0.01,
        load_on: str = "cpu",
        has_server: bool = False,
    ) -> None:
        """The optimiser, AdamW.

        Args:
            lr: The peak learning rate. By default, one that suits the network.
            schedule: How the rate falls to 0 after warm-up, over the run's length.
            warmup_steps: Steps over which the rate rises. At most half of a run is warm-up.
            weight_decay: Applies to matrices, not to biases or norms.
            load_on: The device that pretrained weights are loaded onto. A trainer moves them if it has another.
            has_server: Whether a server samples from the LM in its place.
        """
        super().__init__()
        # Those of the outermost constructor, which is the one that `load_from_checkpoint` calls.
        given = collect_init_args(sys._getframe(), [], classes=(GuideModule,))[-1]
        self.save_hyperparameters({name: _plain(value) for name, value in given.items() if name not in PLACING})
        require_at_least(0, "model", lr=lr, warmup_steps=warmup_steps, weight_decay=weight_decay)
        self.lr, self.schedule, self.warmup_steps, self.weight_decay = lr, schedule, warmup_steps, weight_decay
        self.load_on, self.has_server = load_on, has_server
        #: The Hub commit of each model that it loaded.
        self.commits: dict[str, str] = {}
        #: What it learns, as `task_of` found it.
        self.task: dict[str, Any] | None = None
        self.total_steps: int | None = None
        self.gradient_norm = torch.zeros(())
        #: What the test found beside its metrics, as rows for results.json and W&B.
        self.tables: dict[str, list[dict[str, Any]]] = {}

    @property
    def data(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def task_of(self, data: Any, callbacks: Sequence[Callback]) -> dict[str, Any]:
        """What the network depends on beside the constructor's arguments, such as the labels, as plain values."""
        return {}

    def uses_template(self, data: Any) -> bool:
        """Whether the DataModule gives prompts in the LM's chat template."""
        return getattr(data, "uses_template", lambda _: False)(self.tokens)

    def build(self, **task: Any) -> None:
        """Finish the network for the task."""

    def set_task(self, **task: Any) -> None:
        """Only its `counts` and `numbered` may differ later. Call it yourself where there is no DataModule."""
        if self.task is None:
            self.build(**task)
            self.task = task
        for name in task.keys() - {"counts", "numbered"}:
            if task[name] != self.task.get(name):
                raise UserError(f"this module was built for {name} {self.task.get(name)}, and now meets {task[name]}.")

    def connect(self, data: Any, callbacks: Sequence[Callback] = ()) -> None:
        """Introduce it and its DataModule to each other."""
        try:
            task = self.task_of(data, callbacks)
        except AttributeError as error:
            raise UserError(f"{type(self).__name__} needs {error.name!r} of its DataModule ({error}).") from error
        self.set_task(**task)
        getattr(data, "connect", lambda _: None)(self)

    def note_commit(self, name: Any) -> None:
        """Call it after loading a model, so that a resume and the export ask for the same one."""
        if isinstance(name, str) and (commit := commit_of(name)):
            self.commits[split_revision(name)[0]] = commit

    def new_parameters(self) -> list[nn.Parameter]:
        """Those that start from nothing beside a pretrained network, and so learn faster than it."""
        return []

    def place(self, device: torch.device) -> None:
        """Move what Lightning does not know of, such as a frozen LM."""

    def setup(self, stage: str) -> None:
        self.place(self.trainer.strategy.root_device)
        if self.task is None:
            self.connect(self.data, self.trainer.callbacks)  # type: ignore[attr-defined]

    def unshardable(self) -> list[nn.Parameter]:
        """Those of its parameters that must stay whole under FSDP."""
        return []

    def configure_model(self) -> None:
        if self.device_mesh and not self._sharding:
            self._sharding = Sharding(self, self.device_mesh, self.unshardable())

    def gathered(self) -> AbstractContextManager[None]:
        """All ranks enter it before the first one uses the networks by itself, as for an export."""
        return self._sharding.gathered() if self._sharding else nullcontext()

    def unsharded(self) -> AbstractContextManager[None]:
        """All ranks enter it to read, between two steps, weights that lie outside a transformer's layers."""
        return self._sharding.unsharded() if self._sharding else nullcontext()

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """That of an FSDP run is put together first."""
        path = Path(checkpoint_path) if isinstance(checkpoint_path, str | os.PathLike) else None
        if path and (path.parent / SHARDS).is_dir():
            whole = read_shards(load_checked(path), path, parts=["state_dict"])
            torch.save({**whole, "optimizer_states": []}, checkpoint_path := BytesIO())
            checkpoint_path.seek(0)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def export(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        """Write its guide. `training` says what it learned from, and how well."""
        raise NotImplementedError

    def final_report(self) -> Report | None:
        """The verdict on its guide, where its training is to end with one. The first rank alone calls it."""
        return None

    def fingerprint(self) -> dict[str, str]:
        """Names all that a checkpoint needs and does not hold."""
        return {"frozen weights": weights_fingerprint(self._frozen().values()), "tokenizer": self.tokens.fingerprint}

    def current_lr(self, step: int) -> float:
        peak = self.default_lr if self.lr is None else self.lr
        return peak * rate_factor(step, self.warmup_steps, self.total_steps, self.schedule)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if not getattr(self.data, "is_endless", False):  # Otherwise the clock has worked out the run's length.
            steps = self.trainer.estimated_stepping_batches
            self.total_steps = int(steps) if 0 < steps < math.inf else None
        new = self.new_parameters()
        trained = [p for p in self.parameters() if p.requires_grad and not any(p is other for other in new)]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if (p.ndim > 1) == decays], "decays": decays} for decays in (True, False)
        ]
        if new:
            groups.append({"params": new, "decays": False, "lr_multiplier": _LR_MULTIPLIER_OF_NEW_PARAMETERS})
        return torch.optim.AdamW(
            groups, fused=self.trainer.precision != "16-mixed"
        )  # Clipping needs unscaled gradients.

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.current_lr(self.global_step) * group.get("lr_multiplier", 1)
            group["weight_decay"] = self.weight_decay if group["decays"] else 0.0

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.logs_itself and outputs:
            metrics = step_metrics({**outputs, "loss": outputs["loss"] * self.trainer.accumulate_grad_batches})
            metrics["lr"] = self.trainer.optimizers[0].param_groups[0]["lr"]
            self.log_dict({f"train/{name}": float(value) for name, value in metrics.items()}, batch_size=1)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's own clipping neither gives the norm nor accepts a fused optimiser."""
        norm = torch.nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val or math.inf)
        self.gradient_norm = norm.full_tensor() if isinstance(norm, DTensor) else norm

    def _frozen(self) -> dict[str, torch.Tensor]:
        return {name: p for name, p in self.named_parameters(remove_duplicate=False) if not p.requires_grad}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["task"] = self.task
        for name in self._frozen():
            del checkpoint["state_dict"][name]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Refilling the frozen keys lets loading stay strict about all the others."""
        migrate_checkpoint(checkpoint)
        if checkpoint.get("task") is not None:
            self.set_task(**checkpoint["task"])
        migrate_lora(self, checkpoint["state_dict"], checkpoint.get("optimizer_states", []))
        checkpoint["state_dict"].update(self._frozen())

    def test_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def _log_held_out(self, prefix: str) -> None:
        metrics = self.held_out.compute()
        self.held_out.reset()
        # They are already equal on all ranks.
        named = {f"{prefix}/{name}": value.float() for name, value in metrics.items()}
        self.log_dict(named, logger=None if self.logs_itself else False, sync_dist=True, reduce_fx="max")

    def on_validation_epoch_end(self) -> None:
        self._log_held_out("val")

    def on_test_epoch_end(self) -> None:
        self._log_held_out("test")


class FrozenLmModule(GuideModule):
    """A guide that is trained beside a frozen LM."""

    #: Its generation callback, which it brings unless the Trainer has been given one.
    brings: type[Callback] | None = None
    #: Of `running_lm`. By default bf16 wherever that is quicker.
    lm_precision: Precision | None = None
    is_mapped = False

    def hold(self, lm: Model, trust_remote_code: bool = False, only_samples: bool = False) -> None:
        """Load the LM as `self.lm`. One from which it `only_samples` takes no memory, if a server does that."""
        self.is_mapped = only_samples and self.has_server
        self.lm = mapped_lm(lm, trust_remote_code) if self.is_mapped else frozen_lm(lm, self.load_on, trust_remote_code)
        self.tokens = self.lm.tokens
        self.note_commit(lm)

    def unshardable(self) -> list[nn.Parameter]:
        return list(self.lm.model.parameters())

    @property
    def running_lm(self) -> FrozenLM:
        is_quicker = multiplies_in_bf16(self.lm.device) and self.lm.model.num_parameters() > _LARGE_LM
        return in_precision(self.lm, self.lm_precision or ("bf16" if is_quicker else None))

    @property
    def generation_callback(self) -> Callback | None:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return next((one for one in callbacks if self.brings and isinstance(one, self.brings)), None)

    def configure_callbacks(self) -> list[Callback]:
        return [self.brings()] if self.brings and self.generation_callback is None else []

    def mean_over_ranks(self, total: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        both = self.trainer.strategy.reduce(torch.cat([total.flatten(), count[None]]), reduce_op="sum")
        return (both[:-1] / both[-1]).view(total.shape)

    def as_on_the_first_rank(self, *tensors: torch.Tensor) -> None:
        """Every rank works the same thing out, so that none waits long, but their rounding may differ."""
        for tensor in tensors:
            tensor.detach().copy_(self.trainer.strategy.broadcast(tensor.detach().cpu()))

    def guide(self) -> Any:
        raise NotImplementedError

    def export(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        self.guide().save(folder, training)

    def fingerprint(self) -> dict[str, str]:
        adapter = {"adapter": scales_fingerprint(self.lm.model)} if has_adapter(self.lm.model) else {}
        return {**super().fingerprint(), **parts_of_lm(self.lm.fingerprint), **adapter}

    def place(self, device: torch.device) -> None:
        if not self.is_mapped:
            self.lm.to(device)
