"""From the scores of rollouts to what each token earned."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steerlet.errors import DataError, SteerletError, first_line
from steerlet.generation.contract import Weighted
from steerlet.replies.rollouts import Rollouts

#: How far a text that is ruled out, or has no score, lies below the worst of its prompt's others
_BELOW_THE_WORST = 8.0


class Earned(NamedTuple):
    """Each text's `rewards` [prompts, copies], and each token's `advantages` [prompts, copies, T]."""

    rewards: Tensor
    advantages: Tensor


def leave_one_out(values: Tensor) -> Tensor:
    """Each of `values` [prompts, copies, ...], less the mean of its prompt's other copies.

    That is the leave-one-out baseline (Kool et al., 2019). Among n copies, v − mean(others) = (v − mean) · n / (n − 1).
    """
    copies = values.shape[1]
    centred = values - values.mean(1, keepdim=True)
    return centred * copies / max(copies - 1, 1)


def discounted_shares(scores: Tensor, discount: float) -> Tensor:
    """Each token's return Σₖ discountᵏ · share[t + k], from the scores after each token. Both are [prompts, copies, T].

    A token's share is what it adds to the score. The empty text counts as 0, which is the same for all copies.
    """
    shares = scores.diff(prepend=torch.zeros_like(scores[..., :1]))
    places = torch.arange(scores.shape[-1])
    steps_ahead = places[:, None] - places  # [share's place, token's place]
    discounts = torch.tensor(discount, dtype=shares.dtype) ** steps_ahead
    return shares @ discounts.tril()  # A token earns nothing of the shares before it.


def weighted(scores: Tensor, weight: float) -> Tensor:
    """weight · scores [prompts, copies, ...]. At any weight, a text that is ruled out or has no score comes last."""
    is_scored = scores.isfinite()
    products = weight * scores
    worst = products.where(is_scored, torch.inf).amin(1, keepdim=True)  # [prompts, 1, ...]
    worst = worst.nan_to_num(posinf=0)  # Where none of a prompt's texts has a score
    return products.where(is_scored, worst - _BELOW_THE_WORST)


@dataclass(frozen=True)
class Reward:
    """The reward of a text: Σ weight × score, over the scorers.

    Attributes:
        shares: Whether a token is credited with `discounted_shares` of a score, and not with its text's whole score.
            With None, that is so for the scorers that know prefixes.
    """

    scorers: Sequence[Weighted]
    shares: bool | None = False
    discount: float = 1.0

    @property
    def fingerprint(self) -> list[Any]:
        return [scorer.fingerprint for scorer in self.scorers]

    def _has_shares(self, scorer: Weighted) -> bool:
        if self.shares is None:
            return scorer.preferences.scores_prefixes
        return self.shares

    def _scores(self, scorer: Weighted, rollouts: Rollouts, of_prefixes: bool) -> Tensor:
        """The weighted scores of all prefixes [prompts, copies, T], or else of whole texts [prompts, copies, 1]."""
        try:
            if of_prefixes:
                scores = rollouts.prefix_scores(scorer)
            else:
                scores = rollouts.final_scores(scorer)
                scores = scores[..., None]
        except SteerletError as error:
            raise DataError(f"the reward failed: {error}") from error
        except Exception as error:
            raise DataError(f"the reward {scorer.name} raised {type(error).__name__}: {first_line(error)}") from error
        if scores.isnan().any():
            raise DataError(f"the reward {scorer.name} gave NaN, which cannot be learned.")
        return weighted(scores, scorer.weight)

    def of(self, rollouts: Rollouts) -> Earned:
        """What the rollouts earned. A token's advantage is its return, less that of the other copies at its place."""
        rewards = torch.zeros(rollouts.tokens.shape[:2], dtype=torch.float64)  # [prompts, copies]
        returns = torch.zeros(rollouts.tokens.shape, dtype=torch.float64)  # [prompts, copies, T]
        for scorer in self.scorers:
            has_shares = self._has_shares(scorer)
            scores = self._scores(scorer, rollouts, of_prefixes=has_shares)
            rewards += scores[..., -1]
            if has_shares:
                returns += discounted_shares(scores, self.discount)
            else:
                returns += scores
        return Earned(rewards, leave_one_out(returns))
