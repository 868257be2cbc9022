"""The generation callback: it adds the frozen LM's samples to each batch, just before the batch is used."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from steerlet.errors import require_at_least
from steerlet.generation.loop import decode
from steerlet.keys import Key
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.settings import Sampling
from steerlet.lm.tokens import Ids

Cache = dict[tuple[int, int], list[Ids]]


class Negatives(Callback):
    """A negative is keyed by the seed, its window, its index and how often the window's negatives have been refreshed.

    So there is no state to save. The caches only spare work: what a resume finds missing is drawn again, the same.
    """

    def __init__(
        self, count: int = 2, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, seed: int = 0
    ) -> None:
        """The LM's samples that the energy learns to tell from real text.

        NCE learns the ratio to whatever made them, so only the defaults give the paper's joint model.

        Args:
            count: Negatives for each prefix.
            temperature: Divides the LM's logits.
            top_k: Sample among this many of the likeliest tokens; 0 is all.
            top_p: Sample among the fewest likeliest tokens that hold this much probability.
            seed: Keys the draws.
        """
        require_at_least(1, "negatives", count=count)
        self.count, self.seed = count, seed
        self.sampling = Sampling(temperature, top_k, top_p)
        self.training: Cache = {}
        self.validation: Cache = {}

    def add(self, lm: FrozenLM, batch: dict[str, Any], new_tokens: int, cache: Cache) -> None:
        windows = list(zip(batch["ids"], batch["refreshes"], strict=True))
        if any(window not in cache for window in windows):
            # The whole batch, even if part is cached: kernels round by shape, and a resume must meet the same shapes.
            keys: list[list[Key]] = [[(self.seed, "negative", *w, i) for i in range(self.count)] for w in windows]
            prefill = lm.prefill([lm.tokens.context(prefix) for prefix in batch["prefixes"]])
            for window, drawn in zip(
                windows, decode(lm, prefill, keys, new_tokens, self.sampling).tolist(), strict=True
            ):
                cache.setdefault(window, drawn)
        batch["negatives"] = [cache[window] for window in windows]

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        data = trainer.datamodule
        self.add(pl_module.lm, batch, data.continuation_tokens, self.training)
        while len(self.training) > (data.reuse_span if data.reuse > 1 else 0):
            del self.training[next(iter(self.training))]

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self.add(pl_module.lm, batch, pl_module.spec.continuation_tokens, self.validation)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self.add(pl_module.lm, batch, pl_module.spec.continuation_tokens, {})
