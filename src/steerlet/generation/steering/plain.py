"""The unsteered pass that every way of steering runs beside its own."""

import torch
from torch import Tensor

from steerlet.lm.row_cache import RowCache
from steerlet.lm.tokens import Ids
from steerlet.lm.tuned import TunedPrefill


class PlainRows:
    """The plain cache, and the sum of the plain states, which is what a head pools."""

    def __init__(self, prefill: TunedPrefill, contexts: list[Ids], copies: int, new_tokens: int) -> None:
        self.network = prefill.network
        self.cache = RowCache(prefill, copies, new_tokens)
        self.last = torch.tensor([ids[-1] for ids in contexts], device=prefill.lengths.device).repeat_interleave(copies)
        self.state_sum = (prefill.state_sums - prefill.last_state).repeat_interleave(copies, dim=0)

    def embedded(self) -> Tensor:
        return self.network.embedding(self.last[:, None])

    def log_probs(self, states: Tensor) -> Tensor:
        return self.network.head(states[:, 0]).float().log_softmax(-1)

    def advance(self) -> Tensor:
        """Read each row's last token, and give log p₀."""
        states, fresh = self.cache.run(self.embedded())
        self.cache.append(fresh)
        self.sum_before, self.state_sum = self.state_sum, self.state_sum + states[:, 0]
        return self.log_probs(states)
