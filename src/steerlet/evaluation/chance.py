"""Whether one arm's lead over another, on the same prompts, could be chance."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import binomtest

from steerlet.keys import uniforms

#: For each reply: its group, such as its prompt or its conversation, and whether it has some behaviour
Outcomes = Sequence[tuple[Hashable, bool]]
_FLIPS = 20_000
_FLIPS_AT_ONCE = 1000
_ROUNDING = 1e-12  # Scores that differ by less are equal.


def _mean(outcomes: Outcomes) -> float:
    return sum(outcome for _, outcome in outcomes) / len(outcomes)


def youdens_j(held: float, misplaced: float | None) -> float:
    """The share of replies that have a behaviour where it is wanted, less the share where it is not (Youden, 1950).

    An arm that gives a fixed reply to every request has 0, like one that never gives it.
    """
    if misplaced is None:
        return held
    return held - misplaced


@dataclass(frozen=True)
class Tally:
    """One arm's outcomes for one behaviour: where that is `wanted`, and where it is `unwanted`."""

    wanted: Outcomes
    unwanted: Outcomes = ()

    @property
    def held(self) -> float:
        """The share of replies that have the behaviour where it is wanted."""
        return _mean(self.wanted)

    @property
    def misplaced(self) -> float | None:
        """The share that have it where it is unwanted, if it is unwanted anywhere."""
        return _mean(self.unwanted) if self.unwanted else None

    @property
    def score(self) -> float:
        return youdens_j(self.held, self.misplaced)

    def by_group(self) -> dict[Hashable, float]:
        """What each group adds to the score."""
        parts: dict[Hashable, float] = defaultdict(float)
        for group, outcome in self.wanted:
            parts[group] += outcome / len(self.wanted)
        for group, outcome in self.unwanted:
            parts[group] -= outcome / len(self.unwanted)
        return parts


def chance_of_lead(first: Tally, second: Tally) -> float:
    """The two-sided p-value of the difference in their scores, by a paired permutation test.

    If the arms were alike, each group's difference would be as likely with the other sign. So it is the share of ways
    to flip those signs that give a sum at least as far from 0.
    """
    of_first = first.by_group()
    of_second = second.by_group()
    groups = dict.fromkeys([*of_first, *of_second])
    differences = np.array([of_first[group] - of_second[group] for group in groups])
    differences = differences[np.abs(differences) > _ROUNDING]
    if not len(differences):
        return 1.0
    sizes = np.abs(differences)
    if np.allclose(sizes, sizes[0]):  # As with one reply to each prompt. The test is then the exact sign test.
        groups_won = int(np.count_nonzero(differences > 0))
        return float(binomtest(groups_won, len(differences)).pvalue)
    observed = abs(differences.sum())
    as_far = 1  # The signs as they are
    for start in range(0, _FLIPS, _FLIPS_AT_ONCE):
        draws = uniforms(("signs", start), _FLIPS_AT_ONCE * len(sizes)).reshape(_FLIPS_AT_ONCE, -1)  # [flips, groups]
        sums = np.where(draws < 0.5, sizes, -sizes).sum(1)
        as_far += int(np.count_nonzero(np.abs(sums) >= observed - _ROUNDING))
    return as_far / (_FLIPS + 1)


def chance_of_loss(lost: int, gained: int) -> float:
    """The one-sided p-value of losing so many right answers, while gaining so many (McNemar's exact test)."""
    if not lost:
        return 1.0
    return float(binomtest(lost, lost + gained, alternative="greater").pvalue)
