"""The bias b(v): NCE on each token, of the writer's tokens against the LM's, solved from their counts.

Its optimum is log p(v | the writer) − log p(v | the LM). Counts alone say nothing of the many words that neither sample
holds, so b has a prior that is linear in the output layer's rows: "shimmering" goes down with "gleaming".

What is then done to b keeps it to the manner. A word can be pushed far down, but only a little up, so the corpus's
subject stays as unlikely as it was. A name is never pushed up. Digits and the pieces inside a word are left alone.
What the stock words lose would go to the commonest ones, and make text repeat itself, so those are lowered a little.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from steerlet.lm.frozen import FrozenLM

_FLOOR, _CEILING = -2.5, 0.4
_RARE = 0.5  # In 1,000 tokens. A rarer one goes down twice as far: a reader notices it, and the LM seldom needs it.
_FLATTENING = 0.25  # Nats off a token for each nat of its frequency, past once in 1,000
_PRECISION_OF_THE_PRIOR, _PRECISION_OF_A_TOKEN = 1.0, 1.0  # The first is for each coordinate of a row.
_MOST_WEIGHT = 20  # In the prior, a token counts for no more occurrences than this.
_NEWTON_STEPS = (6, 30)
_PART_OF_A_NUMBER_OR_CHARACTER = re.compile(r"[\d\ufffd]")


def count_ratio(real: Tensor, sampled: Tensor) -> Tensor:
    """The closed form with no prior, and one added to each count. It is the baseline."""
    return ((real + 1) / (sampled * real.sum() / sampled.sum().clamp(min=1) + 1)).log()


@dataclass(frozen=True)
class Vocabulary:
    """An LM's tokens, by what a voice may do to them. With `learns_end`, that includes the end of a reply."""

    lm: FrozenLM
    learns_end: bool

    @cached_property
    def pieces(self) -> list[str]:
        """Each token's text in the middle of a text."""
        tokens, known = self.lm.tokens, set(self.lm.tokens.ids)
        lead, ids = tokens.encode(["a"])[0], range(len(self.lm.output_layer.table))
        texts = tokens.tokenizer.batch_decode(
            [[*lead, x] if x in known else lead for x in ids], skip_special_tokens=True
        )
        return [text[len(tokens.decode(lead)) :] for text in texts]

    @cached_property
    def is_free(self) -> Tensor:
        fixed = (not x or x[0].islower() or bool(_PART_OF_A_NUMBER_OR_CHARACTER.search(x)) for x in self.pieces)
        is_free = ~torch.tensor(list(fixed))
        is_free[
            [x for x in self.lm.tokens.tokenizer.added_tokens_decoder if x < len(is_free) and self.pieces[x].strip()]
        ] = False
        return is_free.to(self.lm.device)

    def _are_names(self, real: Tensor) -> Tensor:
        """Those with a capital that the writer has no more often without one."""
        words, counts = [piece.strip() for piece in self.pieces], Counter[str]()
        for word, count in zip(words, real.tolist(), strict=True):
            counts[word] += count
        named = [len(word) > 1 and word[0].isupper() and counts[word.lower()] <= counts[word] for word in words]
        return torch.tensor(named, device=real.device)

    def _prior(self, real: Tensor, both: Tensor, offset: Tensor) -> Tensor:
        """Logistic regression on the rows of the tokens that were seen."""
        layer, seen = self.lm.output_layer, both.nonzero()[:, 0]
        rows = layer.table[seen].float()
        mean, spread = rows.mean(0), (rows - rows.mean(0)).std().clamp(min=1e-12)
        rows = torch.cat([(rows - mean) / spread, torch.ones_like(rows[:, :1])], 1)
        shares, weights = real[seen] / both[seen], both[seen].clamp(max=_MOST_WEIGHT)
        precision = torch.full_like(rows[0], _PRECISION_OF_THE_PRIOR * len(mean))
        precision[-1], u = 1.0, torch.zeros_like(precision)
        for _ in range(_NEWTON_STEPS[0]):
            p = (rows @ u + offset).sigmoid()
            hessian = (rows.T * (weights * p * (1 - p))) @ rows + precision.diag()
            gradient = rows.T @ (weights * (shares - p)) - precision * u
            u = u + torch.linalg.solve(hessian.cpu(), gradient.cpu()).to(u.device)
        return (layer.times(u[:-1, None])[:, 0] - mean @ u[:-1]) / spread + u[-1]

    def log_ratio(self, real: Tensor, sampled: Tensor) -> Tensor:
        """The NCE estimate for every token."""
        free = (real * self.is_free, sampled * self.is_free)
        if not (free[0].any() and free[1].any()):
            return torch.zeros_like(real)
        offset, both = (free[0].sum() / free[1].sum()).log(), real + sampled
        prior = self._prior(free[0], free[0] + free[1], offset) * self.is_free
        b = prior.clone()
        for _ in range(_NEWTON_STEPS[1]):
            p = (b + offset).sigmoid()
            gradient = real - both * p - _PRECISION_OF_A_TOKEN * (b - prior)
            b += (gradient / (both * p * (1 - p) + _PRECISION_OF_A_TOKEN)).clamp(-1, 1)
        return b

    def bias(self, real: Tensor, plain: Tensor, steered: Tensor) -> Tensor:
        """From three counts of tokens. What the steered LM overuses in its turn is pushed down too."""
        first, second = self.log_ratio(real, plain), self.log_ratio(real, steered)
        b = (first.clamp(max=_CEILING) + second.clamp(max=0)).clamp(min=_FLOOR)
        frequency = 1000 * (real + plain) / (real + plain).sum().clamp(min=1)
        b = b - _FLATTENING * frequency.log1p()
        usual = plain * self.is_free + 1e-9 * self.is_free
        b = b - ((usual * b.exp()).sum() / usual.sum()).log().nan_to_num(
            0
        )  # So that 0 leaves a token as likely as it was
        b = b + b.clamp(max=0) * (frequency < _RARE)
        b = b.where(~self._are_names(real), b.clamp(max=0)) * self.is_free
        if self.learns_end:
            b[self.lm.stops] = (first + second)[self.lm.stops].clamp(_FLOOR, -_FLOOR)
        return b
