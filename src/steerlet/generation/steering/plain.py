"""The unsteered pass that every way of steering runs beside its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from steerlet.lm.paths import shifted
from steerlet.lm.row_cache import RowCache
from steerlet.lm.sampling import top
from steerlet.lm.tuned import TunedPrefill

_TOKENS_TRIED = 10


class PlainRows:
    """The plain cache, and the sum of the plain states, which is what a head pools."""

    def __init__(self, prefill: TunedPrefill, copies: int, new_tokens: int) -> None:
        self.network = prefill.network
        self.cache = RowCache(prefill, copies, new_tokens)
        self.embedded = prefill.last_embedded.repeat_interleave(copies, dim=0)[:, None]  # Each row's last token
        self.state_sum = (prefill.state_sums - prefill.last_state).repeat_interleave(copies, dim=0)
        self.written = self.cache.lengths.new_empty(len(self.embedded), 0)

    def step(self, tokens: Tensor, added: Tensor | None) -> None:
        self.written = torch.cat([self.written, tokens[:, None]], dim=1)
        self.embedded = shifted(self.network.embedding(tokens), added)[:, None]

    def select(self, rows: Tensor) -> None:
        self.cache.select(rows)
        self.state_sum, self.written = self.state_sum[rows], self.written[rows]

    def pooled(self, states: Tensor, count: int = 1) -> Tensor:
        """What a head would see once `count` more tokens, whose states add up to `states` [rows, T, width], follow."""
        return (self.state_sum[:, None] + states) / (self.cache.lengths[:, None, None] + count)

    def gains(self, log_p: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """How much each token would lower a head's loss, for each token of the text, so that length does not dilute it.

        Only the likeliest tokens are tried. Any other is taken to be as good as their mean, and a token that the
        row has written as no better, or the text would repeat its best word.
        """
        likeliest, tried = top(log_p, min(_TOKENS_TRIED, log_p.shape[1]))
        states = self.cache.look_ahead(self.network.embedding(tried))
        gains = -loss(self.pooled(states)) * (self.cache.lengths[:, None] + 1)
        gains = gains - (likeliest.softmax(-1) * gains).sum(-1, keepdim=True)
        is_repeat = (tried[..., None] == self.written[:, None]).any(-1)
        return torch.zeros_like(log_p).scatter_(1, tried, gains.masked_fill(is_repeat & (gains > 0), 0))

    def log_probs(self, states: Tensor) -> Tensor:
        return self.network.head(states[:, 0]).float().log_softmax(-1)

    def commit(self, states: Tensor) -> None:
        """The plain cache has read each row's last token, and found these states."""
        self.cache.commit()
        self.last_state, self.state_sum = states, self.state_sum + states[:, 0]

    def advance(self) -> Tensor:
        """Read each row's last token, and give log p₀."""
        self.commit(self.cache.read(self.embedded)[0])
        return self.log_probs(self.last_state)
