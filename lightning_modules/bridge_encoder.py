"""Time Control's encoder and its three ablations, trained on cached sentence features."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from steerlet.console import notice
from steerlet.data.outline import Unit
from steerlet.datamodules.triplets import TripletDataModule
from steerlet.errors import UserError, require_at_least
from steerlet.evaluation.held_out import HeldOut
from steerlet.guides.time_control.bridge import Dynamics, bridge_scores, contrast, motion_scores
from steerlet.guides.time_control.encoder import Encoder, EncoderNetwork, EncoderSpec
from steerlet.keys import normals
from steerlet.lightning_modules.base import FrozenLmModule
from steerlet.lm.loading import Model
from steerlet.models.settings import DEFAULT_LM

_HISTORY = 8
_DOCUMENTS_FOR_MOMENTS = 256


def _means(values: Tensor) -> dict[str, Tensor]:
    means = values.mean(0)
    return {"loss": means[0], "accuracy": means[1].detach()} if len(means) > 1 else {"loss": means[0]}


class BridgeEncoder(FrozenLmModule):
    default_lr = 2e-3
    usage = "evaluate {}"

    def __init__(
        self,
        lm: Model = DEFAULT_LM,
        objective: Literal["bridge", "motion", "implicit", "vae"] = "bridge",
        latent_size: int = 16,
        hidden_size: int = 128,
        dropout: float = 0.2,
        pin_ends: float = 0.0,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        """The LM and the MLP on its sentence features.

        Args:
            lm: The frozen causal LM: a Hugging Face id or a folder.
            objective: The Brownian bridge, or an ablation: Brownian motion, implicit dynamics, or a VAE.
            latent_size: The numbers in a latent.
            hidden_size: The MLP's width.
            dropout: On the features.
            pin_ends: The weight of the authors' term that draws a first sentence to 0 and a last one to ±1.
            trust_remote_code: Let code that comes with the model run.
        """
        require_at_least(1, "model", latent_size=latent_size, hidden_size=hidden_size)
        require_at_least(0, "model", pin_ends=pin_ends)
        if not 0 <= dropout < 1:
            raise UserError(f"model.dropout is {dropout}, but must be at least 0 and below 1.")
        super().__init__(**kwargs)
        self.hold(lm, trust_remote_code)
        self.objective, self.pin_ends = objective, pin_ends
        self.sizes = (self.lm.width, hidden_size, latent_size)
        self.history = _HISTORY if objective == "implicit" else 0
        self.network = EncoderNetwork(*self.sizes, dropout)
        if objective == "implicit":
            self.recurrence, self.prediction = nn.GRUCell(latent_size, hidden_size), nn.Linear(hidden_size, latent_size)
        if objective == "vae":
            self.log_variance = nn.Linear(hidden_size, latent_size)
            self.reconstruction = nn.Sequential(
                nn.Linear(latent_size, hidden_size), nn.GELU(), nn.Linear(hidden_size, self.lm.width)
            )
        self.held_out = HeldOut(_means)

    def task_of(self, data: Any, callbacks: Sequence[Callback]) -> dict[str, Any]:
        return {**asdict(data.splitter), "max_tokens": data.max_tokens}

    def build(self, unit: Unit, language: str, max_tokens: int) -> None:  # type: ignore[override]
        reading = (unit, language, max_tokens)
        self.spec = EncoderSpec(self.lm.name, self.lm.fingerprint, self.objective, *self.sizes, *reading)

    def on_fit_start(self) -> None:
        validation = self.data.held_out["validation"] if isinstance(self.data, TripletDataModule) else []
        if self.objective != "vae" and len({one["document"] for one in validation}) == 1:
            notice(
                "Validation has one document, and so no negatives: its loss says nothing, and the last weights are "
                "kept. Raise --data.validation_share, or give more documents."
            )
        if self.global_step == 0 and not self.network.standardised.mean.any():
            documents = self.data.training_documents[:_DOCUMENTS_FOR_MOMENTS]
            self.network.standardised.fit(torch.cat([document.features for document in documents]))

    def guide(self) -> Encoder:
        with torch.random.fork_rng([]):
            network = EncoderNetwork(*self.sizes)
        network.load_state_dict(self.network.state_dict())
        encoder = Encoder(network, Dynamics(self.spec.latent_size), self.spec, self.lm)
        if self._trainer and self.data:
            encoder.dynamics = Dynamics.of([encoder.latents(found.features) for found in self.data.training_documents])
        else:
            encoder.dynamics.load_state_dict(self._saved_dynamics)
        return encoder

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["dynamics"] = self.guide().dynamics.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._saved_dynamics: Any = checkpoint.get("dynamics")

    def _of_all_ranks(self, own: Tensor) -> Tensor:
        """Every rank's rows. Its own get the gradients that all ranks' losses give them."""
        gathered: Any = self.all_gather(own, sync_grads=True)
        return gathered.flatten(0, 1)

    def _evidence_bound(self, features: Tensor, keys: list[int]) -> Tensor:
        """Each sentence's loss: its standardised features rebuilt from a sampled z, and KL to N(0, I)."""
        hidden = self.network.hidden(features)
        mean, log_variance = self.network.out(hidden).float(), self.log_variance(hidden).float()
        noise = torch.tensor(np.stack([normals((key, "vae"), mean.shape[1]) for key in keys])).to(mean)
        error = self.reconstruction(mean + (log_variance / 2).exp() * noise) - self.network.standardised(features)
        return (error.square().sum(1) + (mean.square() + log_variance.exp() - 1 - log_variance).sum(1)) / 2

    def _predicted(self, before: Tensor, is_real: Tensor) -> Tensor:
        state = before.new_zeros(len(before), self.recurrence.hidden_size)
        for latent, real in zip(before.unbind(1), is_real.unbind(1), strict=True):
            state = torch.where(real[:, None], self.recurrence(latent, state), state)
        return self.prediction(state).float()

    def forward(self, batch: dict[str, Any], across_ranks: bool = False) -> Tensor:
        """Each triplet's loss, and for a contrastive objective whether the right candidate leads."""
        if self.objective == "vae":
            return self._evidence_bound(batch["features"][:, 1], batch["keys"])[:, None]
        z, (a, b, c) = self.network(batch["features"]).float(), batch["places"][:, :3].float().T
        candidates, documents = z[:, 2 if self.objective == "motion" else 1], batch["documents"]
        right = torch.arange(len(z), device=z.device)
        if across_ranks:
            candidates, documents = self._of_all_ranks(candidates), self._of_all_ranks(documents)
            right = right + self.global_rank * len(z)
        if self.objective == "bridge":
            scores = bridge_scores(z[:, 0], z[:, 2], b - a, c - a, candidates)
        elif self.objective == "motion":
            scores = motion_scores(z[:, 1], c - b, candidates)
        else:
            scores = (self._predicted(z[:, 3:], batch["places"][:, 3:] >= 0)[:, None] * candidates).sum(-1)
        loss, leads = contrast(scores, right, documents)
        pins = (a == 0) * z[:, 0].square().mean(1) + (c == batch["counts"] - 1) * (z[:, 2].abs() - 1).square().mean(1)
        return torch.stack([loss + self.pin_ends * pins, leads], dim=1)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        return _means(self(batch, across_ranks=self.trainer.world_size > 1))

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        """Negatives are the batch's own, which is the same batch on any number of ranks."""
        self.held_out.update(batch.get("rows"), self(batch))
