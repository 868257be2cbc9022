"""The unsteered pass that every way of steering runs beside its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from steerlet.guides.pplm.cache import SteerableCache
from steerlet.lm.sampling import top
from steerlet.tokenization.tokens import Tokens

_TOKENS_TRIED = 10


class PlainRows:
    """The plain cache, and the sum of the plain states, which is what a head pools: all, or the reply's alone."""

    def __init__(self, cache: SteerableCache, reply_alone: bool = False, thinker: Tokens | None = None) -> None:
        """`thinker` is the tokenizer of a model whose thoughts are to leave the sum once they end."""
        self.thinker = thinker
        self.cache, self.unpooled = cache, cache.lengths * reply_alone
        self.state_sum = cache.earlier_states * (not reply_alone)
        self.written = cache.lengths.new_empty(len(cache.lengths), 0)

    def step(self, tokens: Tensor, added: Tensor | None) -> None:
        self.written = torch.cat([self.written, tokens[:, None]], dim=1)
        self.cache.feed(tokens, added)
        if self.thinker and (marks := self.thinker.thought_marks):
            tails = map(self.thinker.decode, self.written[:, -2 * len(marks.closing) :].tolist())
            ended = tokens.new_tensor([tail.rstrip().endswith(marks.closing) for tail in tails]).bool()
            self.state_sum = self.state_sum * ~ended[:, None]
            self.unpooled = self.cache.lengths.where(ended, self.unpooled)

    def select(self, rows: Tensor) -> None:
        self.cache.select(rows)
        self.state_sum, self.written, self.unpooled = self.state_sum[rows], self.written[rows], self.unpooled[rows]

    @property
    def counts(self) -> Tensor:
        """[rows, 1]: how many states are in the sum."""
        return (self.cache.lengths - self.unpooled)[:, None]

    def pooled(self, states: Tensor, count: int = 1) -> Tensor:
        """What a head would see once `count` more tokens, whose states add up to `states` [rows, T, width], follow."""
        return (self.state_sum[:, None] + states) / (self.counts[..., None] + count)

    def gains(self, log_p: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """How much each token would lower a head's loss, for each token of the text, so that length does not dilute it.

        Only the likeliest tokens are tried. Any other is taken to be as good as their mean, and a token that the
        row has written as no better, or the text would repeat its best word.
        """
        likeliest, tried = top(log_p, min(_TOKENS_TRIED, log_p.shape[1]))
        states = self.cache.tried(tried)
        gains = -loss(self.pooled(states)) * (self.counts + 1)
        gains = gains - (likeliest.softmax(-1) * gains).sum(-1, keepdim=True)
        is_repeat = (tried[..., None] == self.written[:, None]).any(-1)
        return torch.zeros_like(log_p).scatter_(1, tried, gains.masked_fill(is_repeat & (gains > 0), 0))

    def advance(self) -> Tensor:
        """Read each row's last token, and give log p₀."""
        states, logits, _ = self.cache.read()
        self.cache.commit()
        self.last_state, self.state_sum = states, self.state_sum + states[:, 0]
        return logits.log_softmax(-1)
