"""Any vectors for the residual stream, as a guide."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from steerlet.generation.contract import Batch
from steerlet.lm.residual import Vectors, adding


@dataclass(frozen=True)
class AddedVectors:
    """A guide that adds these vectors, each after its layer. Unlike a trained one, it checks nothing of the LM."""

    by_layer: Vectors

    def vectors(self, batch: Batch | None = None) -> Vectors:
        return self.by_layer

    def hook(self, model: Any) -> AbstractContextManager[Any]:
        return adding(model, self.by_layer)
