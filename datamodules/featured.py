"""What the DataModules that train on a frozen LM's features share: which are built, by whom, and when."""

import math
from collections import Counter
from typing import Protocol

from steerlet.datamodules.base import CorpusDataModule
from steerlet.datamodules.index import ExampleTable
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.feature_store import FeatureStore
from steerlet.tokenization.tokens import Tokens

# A piece's features are built if the run reads this share of its examples.
_WORTH_BUILDING = 0.1
# A run of at most so many visits only tries whether things work.
_TRIAL_VISITS = 64


class HoldsLM(Protocol):
    """A LightningModule with the frozen LM that computes the features."""

    @property
    def lm(self) -> FrozenLM: ...


def _pieces_of(table: ExampleTable) -> list[str]:
    """The piece of each of a table's examples."""
    return table.examples.data.column("piece").to_pylist()


class FeaturedDataModule(CorpusDataModule):
    """A corpus whose features a frozen LM computes, a `piece` of the `store` at a time. Each example names its piece.

    A piece is built, into the cache, if the run reads enough of it. Other features are computed as they are needed.
    """

    store: FeatureStore | None = None
    #: How many examples the run trains on, once `setup` knows.
    visits = math.inf

    def prepare(self, tokens: Tokens) -> None:
        # The examples that are cut now go into the cache, so their pieces must too. A stream's later ones need not.
        if self.store and not self.held_out:
            self.store.in_memory = False
        super().prepare(tokens)
        if self.store:
            self.store.in_memory = self.streaming

    @property
    def is_brief(self) -> bool:
        """Whether the run reads so little of the corpus that no training piece is worth building."""
        epoch_visits = self.epoch_examples or self.expected_examples or 0
        return self.visits < _WORTH_BUILDING * epoch_visits

    @property
    def is_trial(self) -> bool:
        """Whether the run is so brief that its statistics, too, are taken from next to nothing."""
        return self.is_brief and self.visits <= _TRIAL_VISITS

    @property
    def workers(self) -> int:
        """There are none where features are computed as training goes, since a worker cannot run the LM."""
        if self.store and (self.streaming or self.is_brief):
            return 0
        return super().workers

    def _pieces_worth_building(self) -> list[str]:
        examples_in = Counter[str]()
        for table in self.tables:
            examples_in.update(_pieces_of(table))
        examples_read_of = Counter[str]()
        for examples in self.held_out.values():
            examples_read_of.update(example["piece"] for example in examples)
        if not self.streaming and not self.is_brief:
            examples_read_of.update(_pieces_of(self.tables[0]))
        return [piece for piece, size in examples_in.items() if examples_read_of[piece] >= _WORTH_BUILDING * size]

    def build_features(self) -> None:
        """Compute the pieces that are worth it into the cache. Every rank calls it, after `prepare`."""
        if self.store:
            pieces = self._pieces_worth_building()
            rank, ranks = self._ranks()
            self.store.worth_building = set(pieces)
            self.store.build(pieces, rank, ranks)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        trainer = self.trainer
        if stage != "fit" or trainer is None:
            return
        steps = getattr(trainer.lightning_module, "total_steps", None) or trainer.max_steps
        visits_per_step = self.batch_size * trainer.world_size * trainer.accumulate_grad_batches
        self.visits = steps * visits_per_step if steps > 0 else math.inf  # Lightning's -1 is no limit.
        self.build_features()
