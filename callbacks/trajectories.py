"""The plot of latent trajectories that an encoder's run sends to W&B."""

from itertools import islice
from typing import Any, Protocol, cast

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule

from steerlet.callbacks.media import log_figure, media_loggers
from steerlet.errors import require_at_least
from steerlet.evaluation.plots import trajectories

# Of a document whose features would be computed for the plot alone
_FEW_SENTENCES = 8


class EncodingModule(Protocol):
    """What the plot needs of a LightningModule."""

    @property
    def network(self) -> torch.nn.Module:
        """From sentences' features [sentences, features] to their latents."""


class Trajectories(Callback):
    def __init__(self, documents: int = 6, seed: int = 0) -> None:
        """Validation documents whose latents are plotted after each validation.

        Args:
            documents: How many; 0 turns the plot off.
            seed: Unused, as nothing is drawn.
        """
        require_at_least(0, "plot", documents=documents)
        self.documents = documents

    def on_validation_epoch_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if self.documents and (loggers := media_loggers(trainer)):
            held_out, store = trainer.datamodule.held_out["validation"], trainer.datamodule.store
            spans = islice(dict.fromkeys((e["piece"], e["start"], e["count"]) for e in held_out), self.documents)
            wanted = (
                (x, start + np.arange(count)[: None if store.is_whole(x) else _FEW_SENTENCES])
                for x, start, count in spans
            )
            features = map(torch.from_numpy, store.gather(wanted))
            network = cast(EncodingModule, pl_module).network
            figure = trajectories([network(rows.to(pl_module.device)).float().cpu() for rows in features])
            for logger in loggers:
                log_figure(logger, "trajectories", figure, trainer.global_step)
