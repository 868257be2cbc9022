"""Time Control's encoder (Wang et al., ICLR 2022, arXiv 2203.11370) and its three ablations.

All are trained on cached sentence features. An example is a triplet: sentences a < b < c of one document, followed
by the sentences just before b where the objective needs them.
"""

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

_HISTORY = 8  # The sentences before b that implicit dynamics predicts it from
_DOCUMENTS_FOR_MOMENTS = 256  # That the features' mean and deviation are estimated on


def _mean_metrics(values: Tensor) -> dict[str, Tensor]:
    """The loss, and the accuracy where there is one, from the rows that `BridgeEncoder.forward` gives."""
    means = values.mean(0)
    metrics = {"loss": means[0]}
    if len(means) > 1:
        metrics["accuracy"] = means[1].detach()
    return metrics


def _pinning_loss(latents: Tensor, places: Tensor, sentence_counts: Tensor) -> Tensor:
    """For each triplet, the term of the authors' code that draws a document's first z to 0 and its last to ±1."""
    starts_document = places[:, 0] == 0
    ends_document = places[:, 2] == sentence_counts - 1
    from_zero = latents[:, 0].square().mean(1)
    from_one = (latents[:, 2].abs() - 1).square().mean(1)
    return torch.where(starts_document, from_zero, 0) + torch.where(ends_document, from_one, 0)


class BridgeEncoder(FrozenLmModule):
    """Trains an MLP on the frozen LM's sentence features, so that a document's latents move as a Brownian bridge."""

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
        self.objective = objective
        self.pin_ends = pin_ends
        self.hidden_size = hidden_size
        self.latent_size = latent_size
        #: How many sentences before b the DataModule is to add to each triplet.
        self.history = _HISTORY if objective == "implicit" else 0
        self.network = EncoderNetwork(self.lm.width, hidden_size, latent_size, dropout)
        if objective == "implicit":
            self.recurrence = nn.GRUCell(latent_size, hidden_size)
            self.prediction = nn.Linear(hidden_size, latent_size)
        if objective == "vae":
            self.log_variance = nn.Linear(hidden_size, latent_size)
            self.reconstruction = nn.Sequential(
                nn.Linear(latent_size, hidden_size), nn.GELU(), nn.Linear(hidden_size, self.lm.width)
            )
        self.held_out = HeldOut(_mean_metrics)

    def task_of(self, data: TripletDataModule, callbacks: Sequence[Callback]) -> dict[str, Any]:  # type: ignore[override]
        """How documents are split into sentences, and how much of each is read."""
        return {**asdict(data.splitter), "max_tokens": data.max_tokens}

    def build(self, unit: Unit, language: str, max_tokens: int) -> None:  # type: ignore[override]
        self.spec = EncoderSpec(
            lm=self.lm.name,
            fingerprint=self.lm.fingerprint,
            objective=self.objective,
            width=self.lm.width,
            hidden_size=self.hidden_size,
            latent_size=self.latent_size,
            unit=unit,
            language=language,
            max_tokens=max_tokens,
        )

    def on_fit_start(self) -> None:
        if isinstance(self.data, TripletDataModule) and self.objective != "vae":
            validation_documents = {example["document"] for example in self.data.held_out["validation"]}
            if len(validation_documents) == 1:
                notice(
                    "Validation has one document, and so no negatives: its loss says nothing, and the last weights "
                    "are kept. Raise --data.validation_share, or give more documents."
                )
        if self.global_step == 0 and not self.network.standardised.mean.any():  # A checkpoint has its moments.
            documents = self.data.training_documents[:_DOCUMENTS_FOR_MOMENTS]
            self.network.standardised.fit(torch.cat([document.features for document in documents]))

    def guide(self) -> Encoder:
        """A copy of the network, with the dynamics of the training documents: fitted now, or a checkpoint's."""
        with torch.random.fork_rng([]):  # Making the copy must not move training's draws.
            network = EncoderNetwork(self.lm.width, self.hidden_size, self.latent_size)
        network.load_state_dict(self.network.state_dict())
        encoder = Encoder(network, Dynamics(self.spec.latent_size), self.spec, self.lm)
        if self._trainer and self.data:
            paths = [encoder.latents(document.features) for document in self.data.training_documents]
            encoder.dynamics = Dynamics.of(paths)
        else:
            encoder.dynamics.load_state_dict(self._saved_dynamics)
        return encoder

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["dynamics"] = self.guide().dynamics.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._saved_dynamics: Any = checkpoint.get("dynamics")

    def _of_all_ranks(self, rows: Tensor) -> Tensor:
        """Every rank's rows, one rank after another. This rank's get the gradients that all ranks' losses give them."""
        gathered: Any = self.all_gather(rows, sync_grads=True)
        return gathered.flatten(0, 1)

    def _vae_loss(self, features: Tensor, keys: list[int]) -> Tensor:
        """Each sentence's negative evidence bound, for its standardised features x (Kingma and Welling, 2014).

        ‖x̂(z) − x‖² / 2 + KL(N(μ, σ²) ‖ N(0, I)), with z = μ + σ ε and KL = Σ (μ² + σ² − 1 − log σ²) / 2.
        """
        hidden = self.network.hidden(features)
        mean = self.network.out(hidden).float()  # [sentences, d]
        log_variance = self.log_variance(hidden).float()
        noise = np.stack([normals((key, "vae"), mean.shape[1]) for key in keys])
        sampled = mean + (log_variance / 2).exp() * torch.tensor(noise).to(mean)
        error = self.reconstruction(sampled) - self.network.standardised(features)
        squared_error = error.square().sum(1)
        twice_kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1)
        return (squared_error + twice_kl) / 2

    def _predicted_latent(self, history: Tensor, in_document: Tensor) -> Tensor:
        """The GRU's prediction [triplets, d] of the latent that follows `history` [triplets, sentences, d].

        `in_document` is false for the places that lie before a document's start, which are skipped.
        """
        state = history.new_zeros(len(history), self.recurrence.hidden_size)
        for latent, is_read in zip(history.unbind(1), in_document.unbind(1), strict=True):
            state = torch.where(is_read[:, None], self.recurrence(latent, state), state)
        return self.prediction(state).float()

    def _scores(self, latents: Tensor, places: Tensor, candidates: Tensor) -> Tensor:
        """How well each candidate latent fits each triplet under the objective, as [triplets, candidates]."""
        a, b, c = places[:, :3].float().T
        if self.objective == "bridge":
            return bridge_scores(latents[:, 0], latents[:, 2], b - a, c - a, candidates)
        if self.objective == "motion":
            return motion_scores(latents[:, 1], c - b, candidates)
        # Implicit dynamics scores by a dot product with the prediction, as InfoNCE does (van den Oord et al., 2018).
        predicted = self._predicted_latent(latents[:, 3:], places[:, 3:] >= 0)
        return (predicted[:, None] * candidates).sum(-1)

    def forward(self, batch: dict[str, Any], across_ranks: bool = False) -> Tensor:
        """[triplets, 2]: each one's loss, and 1 where its right candidate scores highest. A VAE has the loss alone."""
        if self.objective == "vae":
            return self._vae_loss(batch["features"][:, 1], batch["keys"])[:, None]
        latents = self.network(batch["features"]).float()  # [triplets, 3 + history, d]

        # Brownian motion predicts z_c, and the others z_b. A triplet's negatives are those of the other triplets.
        candidates = latents[:, 2] if self.objective == "motion" else latents[:, 1]
        documents = batch["documents"]
        targets = torch.arange(len(latents), device=latents.device)
        if across_ranks:
            candidates = self._of_all_ranks(candidates)
            documents = self._of_all_ranks(documents)
            targets = targets + self.global_rank * len(latents)

        scores = self._scores(latents, batch["places"], candidates)
        loss, is_correct = contrast(scores, targets, documents)
        loss = loss + self.pin_ends * _pinning_loss(latents, batch["places"], batch["counts"])
        return torch.stack([loss, is_correct], dim=1)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        return _mean_metrics(self(batch, across_ranks=self.trainer.world_size > 1))

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        # Negatives are the batch's own, which is the same batch on any number of ranks.
        self.held_out.update(batch.get("rows"), self(batch))
