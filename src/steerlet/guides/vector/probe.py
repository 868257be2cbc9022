"""A linear probe on the unsteered LM's reading of a text. It judges steered samples while a vector is chosen."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from steerlet.errors import DataError
from steerlet.generation.prompts import neutral_context
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply, force

_FOLDS, _REPLIES_AT_ONCE, _MOST_JUDGED_TOKENS = 8, 32, 256
_LEAST_EXAMPLES = 16
_UNFOLLOWED = "The LM does not seem to follow this instruction. Reword it, add --model.opposite, or give a larger LM."
_UNSEPARATED = "Check the labels, give more rows, or raise --data.max_tokens if the texts differ only later."


def mean_states(lm: FrozenLM, replies: Sequence[Reply], layers: Sequence[int]) -> Tensor:
    """[replies, layers, width]. A context is left out, and with it the first position, whose state is far larger."""
    with lm.running():
        runs = (replies[start : start + _REPLIES_AT_ONCE] for start in range(0, len(replies), _REPLIES_AT_ONCE))
        return torch.cat([force(lm, some, pools=layers).means for some in runs])


def _ridge(features: Tensor, is_target: Tensor) -> Tensor:
    """[width + 1]: Fisher's discriminant, with the covariance shrunk halfway to its diagonal."""
    ends = torch.stack([features[is_target].mean(0), features[~is_target].mean(0)])
    within = features - ends[(~is_target).long()]
    scale = within.std(0).clamp(min=1e-6)
    within, gap = within / scale / len(within) ** 0.5, (ends[0] - ends[1]) / scale
    # (I + XᵀX)⁻¹ g by Woodbury's identity, since there are fewer texts than dimensions.
    weights = (
        gap - within.T @ torch.linalg.solve(torch.eye(len(within)).to(gap) + within @ within.T, within @ gap)
    ) / scale
    return torch.cat([weights, -(weights @ ends.mean(0))[None]])


def position(probe: Tensor, features: Tensor) -> Tensor:
    """Where texts lie along a direction. On average, unseen texts of its two ends lie at 1 and −1."""
    return features @ probe[:-1] + probe[-1]


def auroc(scores: Tensor, is_target: Tensor) -> Tensor:
    """It is ½ where one side has no text."""
    return ((scores[is_target, None] - scores[~is_target]).sign().mean().nan_to_num(0) + 1) / 2


def fit_probe(features: Tensor, is_target: Tensor, examples: Tensor) -> tuple[Tensor, float]:
    """A probe, and its AUROC by cross-validation. The two sides of one example share a fold."""
    features, held_out = features.cpu().double(), torch.zeros(len(features), dtype=torch.float64)
    for fold in range(_FOLDS):
        is_out = examples % _FOLDS == fold
        held_out[is_out] = position(_ridge(features[~is_out], is_target[~is_out]), features[is_out])
    gap = held_out[is_target].mean() - held_out[~is_target].mean()
    probe = _ridge(features, is_target) * 2 / gap.clamp(min=1e-12)
    return probe.float(), float(auroc(held_out, is_target))


def chance_auroc(targets: int, others: int) -> float:
    """What the best of several layers seldom passes by luck: 3.5 standard errors of Mann and Whitney's U over ½."""
    return 0.5 + 3.5 * ((targets + others + 1) / (12 * targets * others)) ** 0.5


def own_judge(guide: Any, lm: FrozenLM) -> Callable[[list[str]], list[bool]]:
    """Which texts lie at the end that a vector with no labels steers toward."""
    context = neutral_context(lm.tokens, guide.spec.chat)
    most = min(_MOST_JUDGED_TOKENS, (lm.limit or _MOST_JUDGED_TOKENS * 2) - len(context))

    def judge(texts: list[str]) -> list[bool]:
        replies = [Reply(context, ids[:most]) for ids in lm.tokens.continuations(texts)]
        features = mean_states(lm, replies, [guide.spec.probe_layer])[:, 0]
        return (position(guide.network.probes[0].to(features), features) > 0).tolist()

    return judge


def probes_of(
    states: Tensor, is_target: Tensor, labels: Sequence[str | None], instruction: str | None
) -> tuple[int, Tensor]:
    """The place of the layer that separates best, and its probes. An attribute that none separates is refused.

    `states` are [replies, layers, width], and `is_target` [replies, directions]. With no label, the replies are pairs.
    """
    examples, fitted = torch.arange(len(states)) // (1 if labels[0] else 2), []
    for label, side in zip(labels, is_target.T, strict=True):
        counts = int(side.sum()), int((~side).sum())
        if min(counts) < _LEAST_EXAMPLES:
            rows = "rows for each label" if label else "prompts" if instruction else "pairs"
            has = f"{counts[0]:,} labelled {label!r} and {counts[1]:,} others" if label else f"{counts[0]:,}"
            raise DataError(f"a vector needs {_LEAST_EXAMPLES} training {rows}, and there are {has}. Give hundreds.")
        fitted.append([fit_probe(own, side, examples) for own in states.unbind(1)])
        if (best := max(found for _, found in fitted[-1])) < (needed := chance_auroc(*counts)):
            what = f"the rows labelled {label!r} from the others" if label else "the two replies of a pair apart"
            raise DataError(
                f"no layer of the LM tells {what}: the best has an AUROC of {best:.2f}, and chance reaches "
                f"{needed:.2f}. So there is no direction to steer along. {_UNFOLLOWED if instruction else _UNSEPARATED}"
            )
    place = max(range(states.shape[1]), key=lambda place: sum(own[place][1] for own in fitted))
    return place, torch.stack([own[place][0] for own in fitted])
