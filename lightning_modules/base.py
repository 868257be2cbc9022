"""What every trainable thing shares: its optimiser and schedule, and checkpoints without frozen weights."""

import math
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import nn

from steerlet.errors import require_at_least
from steerlet.evaluation.held_out import HeldOut
from steerlet.lm.loading import load_lm
from steerlet.lm.names import commit_of, split_revision
from steerlet.lm.pretrained import weights_fingerprint
from steerlet.lm.tokens import Tokens

Schedule = Literal["cosine", "linear", "constant"]
_LR_MULTIPLIER_OF_NEW_PARAMETERS = 10


def rate_factor(step: int, warmup_steps: int, total_steps: int | None, schedule: Schedule) -> float:
    """The share of the peak rate at `step`, counted from 0. No step has a rate of 0."""
    warmup = min(warmup_steps, total_steps // 2) if total_steps else warmup_steps
    if step < warmup:
        return (step + 1) / (warmup + 1)
    if schedule == "constant" or total_steps is None:
        return 1.0
    done = min((step - warmup) / (total_steps - warmup), 1.0)
    return 1 - done if schedule == "linear" else (1 + math.cos(math.pi * done)) / 2


class GuideModule(LightningModule):
    """`training_step` returns the loss and whatever else should be logged; `tokens` in it counts tokens trained on.

    The learning rate is a function of the step and of today's settings, with no scheduler state. That is why a changed
    rate or length takes effect on a resume.
    """

    tokens: Tokens
    held_out: HeldOut
    #: The rate when none is given.
    default_lr = 1e-4

    def __init__(
        self,
        lr: float | None = None,
        schedule: Schedule = "cosine",
        warmup_steps: int = 20,
        weight_decay: float = 0.01,
        load_on: str = "cpu",
    ) -> None:
        """The optimiser, AdamW.

        Args:
            lr: The peak learning rate. By default, one that suits the network.
            schedule: How the rate falls to 0 after warm-up, over the run's length.
            warmup_steps: Steps over which the rate rises. At most half of a run is warm-up.
            weight_decay: Applies to matrices, not to biases or norms.
            load_on: The device that pretrained weights are loaded onto. A trainer moves them if it has another.
        """
        super().__init__()
        require_at_least(0, "model", lr=lr, warmup_steps=warmup_steps, weight_decay=weight_decay)
        self.lr, self.schedule, self.warmup_steps, self.weight_decay = lr, schedule, warmup_steps, weight_decay
        self.load_on = load_on
        #: The Hub commit of each model that it loaded.
        self.commits: dict[str, str] = {}
        self.total_steps: int | None = None
        self.gradient_norm = torch.zeros(())
        #: Settings of `generate` that its guide cannot do without, for results.json.
        self.advice: dict[str, str] = {}
        #: What the test found beside its metrics, as rows for results.json and W&B.
        self.tables: dict[str, list[dict[str, Any]]] = {}

    @property
    def data(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def note_commit(self, name: str) -> None:
        """Call it after loading a model, so that a resume and the export ask for the same one."""
        if commit := commit_of(name):
            self.commits[split_revision(name)[0]] = commit

    def new_parameters(self) -> list[nn.Parameter]:
        """Those that start from nothing beside a pretrained network, and so learn faster than it."""
        return []

    def place(self, device: torch.device) -> None:
        """Move what Lightning does not know of, such as a frozen LM."""

    def setup(self, stage: str) -> None:
        self.place(self.trainer.strategy.root_device)

    def export(self, folder: Path, training: dict[str, Any]) -> None:
        raise NotImplementedError

    def fingerprint(self) -> dict[str, str]:
        """Names all that a checkpoint needs and does not hold."""
        return {"frozen weights": weights_fingerprint(self._frozen().values()), "tokenizer": self.tokens.fingerprint}

    def current_lr(self, step: int) -> float:
        peak = self.default_lr if self.lr is None else self.lr
        return peak * rate_factor(step, self.warmup_steps, self.total_steps, self.schedule)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        new = self.new_parameters()
        trained = [p for p in self.parameters() if p.requires_grad and not any(p is other for other in new)]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if (p.ndim > 1) == decays], "decays": decays} for decays in (True, False)
        ]
        if new:
            groups.append({"params": new, "decays": False, "haste": _LR_MULTIPLIER_OF_NEW_PARAMETERS})
        return torch.optim.AdamW(groups, fused=True)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.current_lr(self.global_step) * group.get("haste", 1)
            group["weight_decay"] = self.weight_decay if group["decays"] else 0.0

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's own clipping neither gives the norm nor accepts a fused optimiser."""
        self.gradient_norm = torch.nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val or math.inf)

    def _frozen(self) -> dict[str, torch.Tensor]:
        return {name: p for name, p in self.named_parameters(remove_duplicate=False) if not p.requires_grad}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name in self._frozen():
            del checkpoint["state_dict"][name]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Refilling the frozen keys lets loading stay strict about all the others."""
        checkpoint["state_dict"].update(self._frozen())

    def test_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def _log_held_out(self, prefix: str) -> None:
        metrics = self.held_out.compute()
        self.held_out.reset()
        # They are already equal on all ranks. The loggers get them from callbacks/curves.py, at the right step.
        named = {f"{prefix}/{name}": value.float() for name, value in metrics.items()}
        self.log_dict(named, logger=False, sync_dist=True, reduce_fx="max")

    def on_validation_epoch_end(self) -> None:
        self._log_held_out("val")

    def on_test_epoch_end(self) -> None:
        self._log_held_out("test")


class FrozenLmModule(GuideModule):
    """A guide that is trained beside a frozen LM."""

    def hold(self, lm: str, trust_remote_code: bool) -> None:
        self.lm = load_lm(lm, device=self.load_on, trust_remote_code=trust_remote_code)
        self.tokens = self.lm.tokens
        self.note_commit(lm)

    def guide(self) -> Any:
        raise NotImplementedError

    def export(self, folder: Path, training: dict[str, Any]) -> None:
        self.guide().save(folder, training)

    def fingerprint(self) -> dict[str, str]:
        return {**super().fingerprint(), "LM": self.lm.fingerprint["weights"]}

    def place(self, device: torch.device) -> None:
        self.lm.to(device)
