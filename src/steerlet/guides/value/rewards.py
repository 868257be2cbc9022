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


def beyond_the_others(values: Tensor) -> Tensor:
    """Each of [prompts, copies, ...], less the mean of its prompt's other copies (Kool et al., 2019)."""
    copies = values.shape[1]
    return (values - values.mean(1, keepdim=True)) * copies / max(copies - 1, 1)


def discounted_shares(scores: Tensor, discount: float) -> Tensor:
    """Σₖ discountᵏ · share[t + k], from the scores [prompts, copies, T] after each token.

    A token's share is what it adds to the score. The empty text counts as 0, which is the same for all copies.
    """
    shares = scores.diff(prepend=torch.zeros_like(scores[..., :1]))
    places = torch.arange(scores.shape[-1])
    steps_ahead = places[:, None] - places  # [share's place, token's place]
    return shares @ (torch.tensor(discount, dtype=shares.dtype) ** steps_ahead).tril()


def weighted(scores: Tensor, weight: float) -> Tensor:
    """[prompts, copies, ...]. Whatever the weight, a text that is ruled out or has no score comes last."""
    is_scored = scores.isfinite()
    worst = (weight * scores).where(is_scored, torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
    return (weight * scores).where(is_scored, worst - _BELOW_THE_WORST)


@dataclass(frozen=True)
class Reward:
    """Σ weight × score. With `shares` None, each token has its share of those scorers that know prefixes."""

    scorers: Sequence[Weighted]
    shares: bool | None = False
    discount: float = 1.0

    @property
    def fingerprint(self) -> list[Any]:
        return [scorer.fingerprint for scorer in self.scorers]

    def _scores(self, scorer: Weighted, rollouts: Rollouts, of_prefixes: bool) -> Tensor:
        """[prompts, copies, T], or for whole texts [prompts, copies, 1]."""
        try:
            scores = rollouts.prefix_scores(scorer) if of_prefixes else rollouts.final_scores(scorer)[..., None]
        except SteerletError as error:
            raise DataError(f"the reward failed: {error}") from error
        except Exception as error:
            raise DataError(f"the reward {scorer.name} raised {type(error).__name__}: {first_line(error)}") from error
        if scores.isnan().any():
            raise DataError(f"the reward {scorer.name} gave NaN, which cannot be learned.")
        return weighted(scores, scorer.weight)

    def of(self, rollouts: Rollouts) -> Earned:
        rewards = torch.zeros(rollouts.tokens.shape[:2], dtype=torch.float64)
        returns = torch.zeros(rollouts.tokens.shape, dtype=torch.float64)
        for scorer in self.scorers:
            has_shares = scorer.preferences.scores_prefixes if self.shares is None else self.shares
            scores = self._scores(scorer, rollouts, has_shares)
            rewards += scores[..., -1]
            returns += discounted_shares(scores, self.discount) if has_shares else scores
        return Earned(rewards, beyond_the_others(returns))
