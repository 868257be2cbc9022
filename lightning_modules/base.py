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
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import nn
from torch.distributed.tensor import DTensor

from steerlet import api  # noqa: F401  It makes the built-in kinds of guide known.
from steerlet.callbacks.checkpoint_files import load_checked
from steerlet.callbacks.curves import step_metrics, with_undivided_loss
from steerlet.callbacks.shards import SHARDS, read_shards
from steerlet.callbacks.trained import callbacks_of, first_of_type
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
#: The keywords of a module that a run sets by itself. They are no flags, and no checkpoint holds them.
PLACING = ("load_on", "has_server")
_LR_MULTIPLIER_OF_NEW_PARAMETERS = 10
# Parameters. In bf16, a smaller LM would spend on casts what its products save.
_LARGE_LM = 20_000_000
# The entries of a task that may differ between two DataModules of one module
_CHANGEABLE_IN_A_TASK = {"counts", "numbered"}


def rate_factor(step: int, warmup_steps: int, total_steps: int | None, schedule: Schedule) -> float:
    """The share of the peak learning rate at `step`, counted from 0. No step has a rate of 0."""
    if total_steps:
        warmup_steps = min(warmup_steps, total_steps // 2)
    if step < warmup_steps:
        return (step + 1) / (warmup_steps + 1)
    if schedule == "constant" or total_steps is None:
        return 1.0
    progress = min((step - warmup_steps) / (total_steps - warmup_steps), 1.0)
    if schedule == "linear":
        return 1 - progress
    return (1 + math.cos(math.pi * progress)) / 2


def parts_of_lm(fingerprint: Fingerprint) -> dict[str, str]:
    """An LM's fingerprint, under the names by which a checkpoint's header and a refusal to resume know its parts."""
    parts = {"LM": fingerprint["weights"]}
    for part, value in fingerprint.items():
        if part not in ("weights", "tokenizer"):
            parts[f"LM's {part}"] = value
    return parts


def _storable(value: Any) -> Any:
    """A constructor's argument as plain values, since a checkpoint is never unpickled. A live model gives its name."""
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return str(value)
    return name_of_model(value)


def _unsharded_checkpoint(path: Path) -> BytesIO:
    """The checkpoint of an FSDP run as one file in memory, with whole weights and no optimiser state."""
    checkpoint = read_shards(load_checked(path), path, parts=["state_dict"])
    checkpoint["optimizer_states"] = []
    file = BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return file


class GuideModule(LightningModule):
    """The base class of everything that is trained. It works under any Trainer, and loads with no data.

    `training_step` returns the loss and whatever else should be logged; `tokens` in it counts tokens trained on.
    `validation_step` updates `held_out`, whose metrics must include `loss`.

    The learning rate is a function of the step and of today's settings, with no scheduler state. That is why a changed
    rate or length takes effect on a resume.
    """

    tokens: Tokens
    held_out: HeldOut
    #: The learning rate when none is given.
    default_lr = 1e-4
    #: The command that uses its guide, with {} for the run's folder.
    usage = 'generate --guide {} --prompt "Some text"'
    #: Whether it logs through Lightning. `Curves` turns that off, and logs in its place.
    logs_itself = True
    #: Whether the module may choose the precision of training, since the run's settings name none.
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
        arguments = collect_init_args(sys._getframe(), [], classes=(GuideModule,))[-1]
        self.save_hyperparameters({name: _storable(value) for name, value in arguments.items() if name not in PLACING})
        require_at_least(0, "model", lr=lr, warmup_steps=warmup_steps, weight_decay=weight_decay)
        self.lr = lr
        self.schedule = schedule
        self.warmup_steps = warmup_steps
        self.weight_decay = weight_decay
        self.load_on = load_on
        self.has_server = has_server
        #: The Hub commit of each model that was loaded, by its repository.
        self.commits: dict[str, str] = {}
        #: What `task_of` returned. None until the network has been built for a task.
        self.task: dict[str, Any] | None = None
        #: The run's length in optimiser steps, where it is known.
        self.total_steps: int | None = None
        #: Of the last step, before clipping.
        self.gradient_norm = torch.zeros(())
        #: What the test found beside its metrics, as rows for results.json and W&B.
        self.tables: dict[str, list[dict[str, Any]]] = {}

    @property
    def data(self) -> Any:
        """The Trainer's DataModule, which may be of any class of the user's."""
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def task_of(self, data: LightningDataModule, callbacks: Sequence[Callback]) -> dict[str, Any]:
        """What the network depends on beside the constructor's arguments, such as the labels, as plain values.

        A subclass names the DataModule that it reads. `connect` refuses one that lacks what it needs.
        """
        return {}

    def uses_template(self, data: object) -> bool:
        """Whether the DataModule gives prompts in the LM's chat template. One of a user's may not say."""
        if not hasattr(data, "uses_template"):
            return False
        return data.uses_template(self.tokens)

    def build(self, **task: Any) -> None:
        """Finish the network for the task."""

    def set_task(self, **task: Any) -> None:
        """Build the network for a task, or check that it was built for this one.

        Only the task's `counts` and `numbered` may differ later. Call it yourself where there is no DataModule.
        """
        if self.task is None:
            self.build(**task)
            self.task = task
        for name in task.keys() - _CHANGEABLE_IN_A_TASK:
            if task[name] != self.task.get(name):
                raise UserError(f"this module was built for {name} {self.task.get(name)}, and now meets {task[name]}.")

    def connect(self, data: LightningDataModule, callbacks: Sequence[Callback] = ()) -> None:
        """Take the task from the DataModule, and let the DataModule take what it needs of this module."""
        try:
            task = self.task_of(data, callbacks)
        except AttributeError as error:
            raise UserError(f"{type(self).__name__} needs {error.name!r} of its DataModule ({error}).") from error
        self.set_task(**task)
        if hasattr(data, "connect"):
            data.connect(self)

    def note_commit(self, name: object) -> None:
        """Record the Hub commit of a model that was just loaded, so that a resume and the export ask for the same."""
        if not isinstance(name, str):
            return
        commit = commit_of(name)
        if commit:
            repository, _ = split_revision(name)
            self.commits[repository] = commit

    def new_parameters(self) -> list[nn.Parameter]:
        """The parameters that start from nothing beside a pretrained network, and so learn faster than it."""
        return []

    def place(self, device: torch.device) -> None:
        """Move what Lightning does not know of, such as a frozen LM."""

    def setup(self, stage: str) -> None:
        self.place(self.trainer.strategy.root_device)
        if self.task is None:
            self.connect(self.data, callbacks_of(self.trainer))

    def unshardable(self) -> list[nn.Parameter]:
        """The parameters that must stay whole under FSDP."""
        return []

    def configure_model(self) -> None:
        if self.device_mesh and not self._sharding:
            self._sharding = Sharding(self, self.device_mesh, self.unshardable())

    def gathered(self) -> AbstractContextManager[None]:
        """A context in which the first rank may use the networks by itself, as for an export. All ranks enter it."""
        if self._sharding:
            return self._sharding.gathered()
        return nullcontext()

    def unsharded(self) -> AbstractContextManager[None]:
        """A context for reading, between two steps, weights outside a transformer's layers. All ranks enter it."""
        if self._sharding:
            return self._sharding.unsharded()
        return nullcontext()

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """Lightning's method, which here also takes the sharded checkpoint of an FSDP run."""
        if isinstance(checkpoint_path, str | os.PathLike):
            path = Path(checkpoint_path)
            if (path.parent / SHARDS).is_dir():
                checkpoint_path = _unsharded_checkpoint(path)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def export(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        """Write the trained guide to `folder`. `training` says what it learned from, and how well."""
        raise NotImplementedError

    def final_report(self) -> Report | None:
        """The verdict on the guide, where its training is to end with one. The first rank alone calls it."""
        return None

    def fingerprint(self) -> dict[str, str]:
        """A hash of each thing that a checkpoint needs and does not hold, by the thing's name."""
        return {"frozen weights": weights_fingerprint(self._frozen().values()), "tokenizer": self.tokens.fingerprint}

    def current_lr(self, step: int) -> float:
        peak = self.default_lr if self.lr is None else self.lr
        return peak * rate_factor(step, self.warmup_steps, self.total_steps, self.schedule)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        """Matrices, then biases and norms, then any new parameters. Stored optimiser states rely on this order."""
        new_parameters = self.new_parameters()
        new_ids = {id(parameter) for parameter in new_parameters}
        matrices = []
        biases_and_norms = []
        for parameter in self.parameters():
            if not parameter.requires_grad or id(parameter) in new_ids:
                continue
            if parameter.ndim > 1:
                matrices.append(parameter)
            else:
                biases_and_norms.append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": matrices, "decays": True},
            {"params": biases_and_norms, "decays": False},
        ]
        if new_parameters:
            groups.append(
                {"params": new_parameters, "decays": False, "lr_multiplier": _LR_MULTIPLIER_OF_NEW_PARAMETERS}
            )
        return groups

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if not getattr(self.data, "is_endless", False):  # Otherwise the clock has worked out the run's length.
            steps = self.trainer.estimated_stepping_batches
            self.total_steps = int(steps) if 0 < steps < math.inf else None
        # In fp16, a fused optimiser unscales the gradients itself, which is too late for clipping.
        is_fused = self.trainer.precision != "16-mixed"
        return torch.optim.AdamW(self._parameter_groups(), fused=is_fused)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.current_lr(self.global_step) * group.get("lr_multiplier", 1)
            group["weight_decay"] = self.weight_decay if group["decays"] else 0.0

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not self.logs_itself or not outputs:
            return
        metrics = step_metrics(with_undivided_loss(outputs, self.trainer))
        metrics["lr"] = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.log_dict({f"train/{name}": float(value) for name, value in metrics.items()}, batch_size=1)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip by norm, and keep the norm. Lightning's own clipping neither gives it nor accepts a fused optimiser."""
        norm = torch.nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val or math.inf)
        if isinstance(norm, DTensor):
            norm = norm.full_tensor()
        self.gradient_norm = norm

    def _frozen(self) -> dict[str, torch.Tensor]:
        """The parameters that do not learn, under each of their names."""
        parameters = self.named_parameters(remove_duplicate=False)
        return {name: parameter for name, parameter in parameters if not parameter.requires_grad}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["task"] = self.task
        for name in self._frozen():
            del checkpoint["state_dict"][name]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Build for the stored task, and refill the frozen keys, so that loading stays strict about the others."""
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
        prefixed = {f"{prefix}/{name}": value.float() for name, value in metrics.items()}
        to_loggers = None if self.logs_itself else False  # None is Lightning's default.
        # The metrics are already equal on all ranks, so their largest is each rank's own, with no rounding.
        self.log_dict(prefixed, logger=to_loggers, sync_dist=True, reduce_fx="max")

    def on_validation_epoch_end(self) -> None:
        self._log_held_out("val")

    def on_test_epoch_end(self) -> None:
        self._log_held_out("test")


class FrozenLmModule(GuideModule):
    """A guide that is trained beside a frozen LM."""

    #: The class of the callback that samples for this module. One is added unless the Trainer has been given one.
    default_callback: type[Callback] | None = None
    #: The precision of `running_lm`. By default bf16 wherever that is quicker.
    lm_precision: Precision | None = None
    #: Whether the LM's weights are only mapped from their files, since a server runs it.
    is_mapped = False

    def hold(self, lm: Model, trust_remote_code: bool = False, only_samples: bool = False) -> None:
        """Load the LM as `self.lm`. If the module `only_samples` from it, and has a server, it takes no memory."""
        self.is_mapped = only_samples and self.has_server
        if self.is_mapped:
            self.lm = mapped_lm(lm, trust_remote_code)
        else:
            self.lm = frozen_lm(lm, self.load_on, trust_remote_code)
        self.tokens = self.lm.tokens
        self.note_commit(lm)

    def unshardable(self) -> list[nn.Parameter]:
        return list(self.lm.model.parameters())

    @property
    def running_lm(self) -> FrozenLM:
        """The LM in the precision in which training runs it."""
        precision = self.lm_precision
        is_bf16_quicker = multiplies_in_bf16(self.lm.device) and self.lm.model.num_parameters() > _LARGE_LM
        if precision is None and is_bf16_quicker:
            precision = "bf16"
        return in_precision(self.lm, precision)

    @property
    def generation_callback(self) -> Callback | None:
        """The Trainer's callback that samples for this module."""
        if self.default_callback is None:
            return None
        return first_of_type(callbacks_of(self.trainer), self.default_callback)

    def configure_callbacks(self) -> list[Callback]:
        if self.default_callback and self.generation_callback is None:
            return [self.default_callback()]
        return []

    def mean_over_ranks(self, total: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        """The ranks' summed `total` over their summed scalar `count`, in the shape of `total`."""
        packed = torch.cat([total.flatten(), count[None]])  # One collective carries both.
        summed = self.trainer.strategy.reduce(packed, reduce_op="sum")
        return (summed[:-1] / summed[-1]).view(total.shape)

    def copy_from_first_rank(self, *tensors: torch.Tensor) -> None:
        """Overwrite the tensors with the first rank's.

        Every rank works the same thing out, so that none waits long, but their rounding may differ.
        """
        for tensor in tensors:
            on_first_rank = self.trainer.strategy.broadcast(tensor.detach().cpu())
            tensor.detach().copy_(on_first_rank)

    def guide(self) -> Any:
        """The guide with the weights as they are now. It may be of any class that has `save(folder, training)`."""
        raise NotImplementedError

    def export(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        self.guide().save(folder, training)

    def fingerprint(self) -> dict[str, str]:
        fingerprints = super().fingerprint()
        fingerprints.update(parts_of_lm(self.lm.fingerprint))
        if has_adapter(self.lm.model):
            fingerprints["adapter"] = scales_fingerprint(self.lm.model)
        return fingerprints

    def place(self, device: torch.device) -> None:
        if not self.is_mapped:
            self.lm.to(device)
