"""The unsteered pass that every way of steering runs beside its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from steerlet.guides.pplm.cache import SteerableCache
from steerlet.lm.sampling import top
from steerlet.tokenization.tokens import Tokens

_TOKENS_TRIED = 10


class PlainRows:
    """The plain cache, and the sum of the plain states, which is what a head pools: all, or the reply's alone.

    Attributes:
        state_sum: [rows, width]
        unpooled: [rows]: how many of the cache's tokens the sum leaves out.
        written: [rows, tokens so far]
    """

    last_state: Tensor  # [rows, 1, width], of the tokens that `advance` last read

    def __init__(self, cache: SteerableCache, reply_alone: bool = False, thinker: Tokens | None = None) -> None:
        """`thinker` is the tokenizer of a model whose thoughts are to leave the sum once they end."""
        self.thinker = thinker
        self.cache = cache
        if reply_alone:
            self.unpooled = cache.lengths.clone()
            self.state_sum = torch.zeros_like(cache.earlier_states)
        else:
            self.unpooled = torch.zeros_like(cache.lengths)
            self.state_sum = cache.earlier_states
        self.written = cache.lengths.new_empty(len(cache.lengths), 0)

    def step(self, tokens: Tensor, added: Tensor | None) -> None:
        self.written = torch.cat([self.written, tokens[:, None]], dim=1)
        self.cache.feed(tokens, added)
        if self.thinker and self.thinker.thought_marks:
            self._drop_ended_thoughts(self.thinker, self.thinker.thought_marks.closing)

    def _drop_ended_thoughts(self, thinker: Tokens, closing_mark: str) -> None:
        """Empty the sum of each row that has just written the mark."""
        tail_tokens = 2 * len(closing_mark)  # Enough for a token to each character, and spaces after them
        tails = [thinker.decode(ids) for ids in self.written[:, -tail_tokens:].tolist()]
        has_ended = self.written.new_tensor([tail.rstrip().endswith(closing_mark) for tail in tails]).bool()
        self.state_sum = self.state_sum.masked_fill(has_ended[:, None], 0)
        self.unpooled = torch.where(has_ended, self.cache.lengths, self.unpooled)

    def select(self, rows: Tensor) -> None:
        self.cache.select(rows)
        self.state_sum = self.state_sum[rows]
        self.written = self.written[rows]
        self.unpooled = self.unpooled[rows]

    @property
    def counts(self) -> Tensor:
        """[rows, 1]: how many states are in the sum."""
        return (self.cache.lengths - self.unpooled)[:, None]

    def pooled(self, states: Tensor, count: int = 1) -> Tensor:
        """What a head would see once `count` more tokens, whose states add up to `states` [rows, T, width], follow."""
        return (self.state_sum[:, None] + states) / (self.counts[..., None] + count)

    def gains(self, log_p: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """[rows, vocabulary]: how much each token would lower the heads' `loss`, if it came next.

        Only the likeliest tokens are tried. Any other is taken to be as good as their mean, and a token that the
        row has written as no better, or the text would repeat its best word.
        """
        tried_log_p, tried = top(log_p, min(_TOKENS_TRIED, log_p.shape[1]))  # [rows, tried], as are the gains
        features = self.pooled(self.cache.tried(tried))
        # One token moves a mean of n states by 1/n. Multiplying by n keeps length from diluting its gain.
        gains = -loss(features) * (self.counts + 1)
        mean_gain = (tried_log_p.softmax(-1) * gains).sum(-1, keepdim=True)
        gains = gains - mean_gain
        is_repeat = (tried[..., None] == self.written[:, None]).any(-1)
        gains = gains.masked_fill(is_repeat & (gains > 0), 0)
        return torch.zeros_like(log_p).scatter_(1, tried, gains)

    def advance(self) -> Tensor:
        """Read each row's last token, and give log p₀ as [rows, vocabulary]."""
        output = self.cache.read()
        self.cache.commit()
        self.last_state = output.states
        self.state_sum = self.state_sum + output.states[:, 0]
        return output.logits.log_softmax(-1)
