"""The unsteered pass that every way of steering runs beside its own."""

from torch import Tensor

from steerlet.lm.paths import shifted
from steerlet.lm.row_cache import RowCache
from steerlet.lm.tuned import TunedPrefill


class PlainRows:
    """The plain cache, and the sum of the plain states, which is what a head pools."""

    def __init__(self, prefill: TunedPrefill, copies: int, new_tokens: int) -> None:
        self.network = prefill.network
        self.cache = RowCache(prefill, copies, new_tokens)
        self.embedded = prefill.last_embedded.repeat_interleave(copies, dim=0)[:, None]  # Each row's last token
        self.state_sum = (prefill.state_sums - prefill.last_state).repeat_interleave(copies, dim=0)

    def step(self, tokens: Tensor, added: Tensor | None) -> None:
        self.embedded = shifted(self.network.embedding(tokens), added)[:, None]

    def select(self, rows: Tensor) -> None:
        self.cache.select(rows)
        self.state_sum = self.state_sum[rows]

    def pooled(self, states: Tensor, count: int = 1) -> Tensor:
        """What a head would see once `count` more tokens, whose states add up to `states` [rows, T, width], follow."""
        return (self.state_sum[:, None] + states) / (self.cache.lengths[:, None, None] + count)

    def log_probs(self, states: Tensor) -> Tensor:
        return self.network.head(states[:, 0]).float().log_softmax(-1)

    def advance(self) -> Tensor:
        """Read each row's last token, and give log p₀."""
        states, fresh = self.cache.run(self.embedded)
        self.cache.append(fresh)
        self.last_state, self.state_sum = states, self.state_sum + states[:, 0]
        return self.log_probs(states)
