"""What the DataModules that train on a frozen LM's features share: which are built, by whom, and when."""

import math
from collections import Counter

from steerlet.datamodules.base import CorpusDataModule
from steerlet.networks.feature_store import FeatureStore
from steerlet.tokenization.tokens import Tokens

# A piece's features are built if the run reads this share of its examples.
_WORTH_BUILDING = 0.1
_TRIAL_VISITS = 64


class FeaturedDataModule(CorpusDataModule):
    """Each example names a `piece` of its `store`."""

    store: FeatureStore | None = None
    #: How many examples the run trains on, once `setup` knows.
    visits = math.inf

    def prepare(self, tokens: Tokens) -> None:
        if self.store and not self.held_out:
            self.store.in_memory = False
        super().prepare(tokens)
        if self.store:
            self.store.in_memory = self.streaming

    @property
    def is_brief(self) -> bool:
        """Whether the run reads so little of the corpus that no training piece is worth building."""
        return self.visits < _WORTH_BUILDING * (self.epoch_examples or self.expected_examples or 0)

    @property
    def is_trial(self) -> bool:
        """Whether it is so brief that its statistics, too, are taken from next to nothing."""
        return self.is_brief and self.visits <= _TRIAL_VISITS

    @property
    def workers(self) -> int:
        """A worker cannot run the LM."""
        return 0 if self.store and (self.streaming or self.is_brief) else super().workers

    def _pieces_read(self) -> list[str]:
        read = Counter(example["piece"] for examples in self.held_out.values() for example in examples)
        sizes = Counter(piece for table in self.tables for piece in table.examples.data.column("piece").to_pylist())
        if not self.streaming and not self.is_brief:
            read.update(self.tables[0].examples.data.column("piece").to_pylist())
        return [piece for piece, size in sizes.items() if read[piece] >= _WORTH_BUILDING * size]

    def build_features(self) -> None:
        """Every rank calls it. `prepare` has been called."""
        if self.store:
            self.store.worth_building = set(pieces := self._pieces_read())
            self.store.build(pieces, *self._ranks())

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and (trainer := self.trainer):
            steps = getattr(trainer.lightning_module, "total_steps", None) or trainer.max_steps
            batch = self.batch_size * trainer.world_size * trainer.accumulate_grad_batches
            self.visits = steps * batch if steps > 0 else math.inf
            self.build_features()
