"""From the scores of rollouts to what each token earned."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from steerlet.errors import DataError, SteerletError, first_line
from steerlet.generation.contract import Weighted
from steerlet.generation.rollouts import Rollouts


def _beyond_the_others(scores: Tensor) -> Tensor:
    """Each of [prompts, copies], less the mean of its prompt's other copies."""
    return (scores - scores.mean(1, keepdim=True)) * scores.shape[1] / (scores.shape[1] - 1)


def discounted_shares(scores: Tensor, discount: float) -> Tensor:
    """Σₖ discountᵏ · share[t + k], from the scores [prompts, copies, T] after each token.

    A token's share is what it adds to the score. No empty text is scored: the other copies stand in for it.
    """
    shares = torch.cat([_beyond_the_others(scores[..., 0])[..., None], scores.diff()], dim=-1)
    ahead = torch.arange(scores.shape[-1])[:, None] - torch.arange(scores.shape[-1])
    return shares @ (torch.tensor(discount, dtype=shares.dtype) ** ahead).tril()


@dataclass(frozen=True)
class Reward:
    """Σ weight × score. With `shares` None, each token has its share of those scorers that know prefixes."""

    scorers: Sequence[Weighted]
    shares: bool | None
    discount: float

    @property
    def fingerprint(self) -> list[Any]:
        return [one.fingerprint for one in self.scorers]

    def _scores(self, one: Weighted, rollouts: Rollouts, of_prefixes: bool) -> Tensor:
        try:
            scores = rollouts.prefix_scores(one) if of_prefixes else rollouts.final_scores(one)[..., None]
        except SteerletError as error:
            raise DataError(f"the reward failed: {error}") from error
        except Exception as error:
            raise DataError(f"the reward {one.name} raised {type(error).__name__}: {first_line(error)}") from error
        if scores.isnan().any() or scores.isneginf().any():
            raise DataError(f"the reward {one.name} gave NaN or -inf, which cannot be learned. Give a finite penalty.")
        # A text with no score, such as one that is too short for its coherence, comes last among its prompt's.
        weighted = (one.weight * scores).where(scores.isfinite(), torch.inf)
        lowest = weighted.amin(1, keepdim=True).nan_to_num(posinf=0)
        return weighted.where(scores.isfinite(), lowest)

    def of(self, rollouts: Rollouts) -> tuple[Tensor, Tensor]:
        """Each text's reward [prompts, copies], and each token's return [prompts, copies, T]."""
        rewards = torch.zeros(rollouts.tokens.shape[:2], dtype=torch.float64)
        returns = torch.zeros(rollouts.tokens.shape, dtype=torch.float64)
        for one in self.scorers:
            has_shares = one.preferences.scores_prefixes if self.shares is None else self.shares
            scores = self._scores(one, rollouts, has_shares)
            rewards += scores[..., -1]
            returns += discounted_shares(scores, self.discount) if has_shares else _beyond_the_others(scores)
        return rewards.float().to(rollouts.tokens.device), returns.float().to(rollouts.tokens.device)
