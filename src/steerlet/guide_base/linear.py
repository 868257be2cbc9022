"""Guides that are linear in the LM's weights. They cost next to nothing to run, add up, and merge."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from steerlet.errors import UserError
from steerlet.exports.cards import quoted
from steerlet.generation.contract import Batch, Preferences, Start
from steerlet.generation.options import Options
from steerlet.guide_base.saved import Guide
from steerlet.lm.activations import Activations
from steerlet.lm.decoding import DecodeState
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.identity import Fingerprint, difference, model_fingerprint
from steerlet.lm.low_rank import Changes, changed, named_for, summed
from steerlet.locations import without_path


class LinearGuide(Guide):
    """A guide that is a change to the LM's weights. Its spec's `chat` says whether it learned in the chat template."""

    def times(self, weight: float) -> Self:
        """The guide whose weight 1 is this one's `weight`."""
        raise NotImplementedError

    def changes(self, activations: Activations) -> Changes:
        """Its low-rank changes, by module. Merged models, adapters and GGUF files are written from these alone."""
        raise NotImplementedError

    def hook(self, model: Any) -> AbstractContextManager[Any]:
        """A context within which the guide steers a `transformers` model. Unlike `hooked`, it checks nothing."""
        raise NotImplementedError

    @property
    def about(self) -> str:
        """What the guide learned from, for a cell of a merged file's card."""
        training = self.manifest.get("training", {})
        return quoted(without_path(training.get("data", "-")))

    @property
    def preferences(self) -> Preferences:
        return Preferences(chat=self.spec.chat)

    def _check_model(self, name: str, fingerprint: Fingerprint) -> None:
        part = difference(self.spec.fingerprint, fingerprint)
        if part:
            raise UserError(
                f"this is {self.title} for {self.spec.lm}, and {name} is another model: it differs in its {part}. "
                f"Train one on that: steerlet train --config {self.name} --model.lm {name}"
            )

    def attach(self, lm: FrozenLM, options: Options) -> None:
        self._check_model(lm.name, lm.fingerprint)
        self.network.to(lm.device)

    @contextmanager
    def hooked(self, model: Any) -> Iterator[None]:
        """Meanwhile the guide steers a live `transformers` model, which must be the one that it was trained on."""
        self._check_model(model.name_or_path, model_fingerprint(model))
        with self.hook(model):
            yield


@dataclass(frozen=True)
class LowRankSteering:
    """A guide that applies any low-rank changes."""

    changes: Changes

    def steer(self, batch: Batch, start: Start) -> DecodeState:
        changes = summed([batch.changes, named_for(batch.lm.model, self.changes)])
        return start(replace(batch, changes=changes, _prefills=[]))  # Contexts must be read anew, with the changes.

    def hook(self, model: Any) -> AbstractContextManager[Any]:
        return changed(model, named_for(model, self.changes))
