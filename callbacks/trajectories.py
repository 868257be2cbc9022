"""The plot of latent trajectories that an encoder's run sends to W&B."""

from itertools import islice
from typing import Protocol, cast

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from steerlet.callbacks.media import log_figure, media_loggers
from steerlet.callbacks.trained import data_of
from steerlet.datamodules.triplets import TripletDataModule
from steerlet.errors import require_at_least
from steerlet.evaluation.plots import trajectories

# So many sentences are plotted of a document whose features would be computed for the plot alone
_FEW_SENTENCES = 8


class EncodingModule(Protocol):
    """What the plot needs of a LightningModule."""

    @property
    def network(self) -> torch.nn.Module:
        """The map from sentences' features [sentences, features] to their latents."""


class Trajectories(Callback):
    """A plot of the paths that validation documents take through the latent space."""

    def __init__(self, documents: int = 6, seed: int = 0) -> None:
        """Validation documents whose latents are plotted after each validation.

        Args:
            documents: How many; 0 turns the plot off.
            seed: Unused, as nothing is drawn.
        """
        require_at_least(0, "plot", documents=documents)
        self.documents = documents

    def _features(self, data: TripletDataModule) -> list[torch.Tensor]:
        """The features of each plotted document, as [sentences, features]."""
        assert data.store
        # Many validation triplets come from one document.
        spans = dict.fromkeys((row["piece"], row["start"], row["count"]) for row in data.held_out["validation"])
        wanted = []
        for piece, start, count in islice(spans, self.documents):
            if not data.store.is_whole(piece):
                count = min(count, _FEW_SENTENCES)
            wanted.append((piece, start + np.arange(count)))
        return [torch.from_numpy(features) for features in data.store.gather(wanted)]

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loggers = media_loggers(trainer)
        if not self.documents or not loggers:
            return
        network = cast(EncodingModule, pl_module).network
        paths = []  # Each is [sentences, latent size].
        for features in self._features(cast(TripletDataModule, data_of(trainer))):
            latents = network(features.to(pl_module.device))
            paths.append(latents.float().cpu())
        figure = trajectories(paths)
        for logger in loggers:
            log_figure(logger, "trajectories", figure, trainer.global_step)
