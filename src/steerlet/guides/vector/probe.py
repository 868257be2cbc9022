"""A vector's own probes, which judge steered samples while it is chosen."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from steerlet.errors import DataError
from steerlet.generation.prompts import neutral_context
from steerlet.guides.probe import chance_auroc, fit_probe, mean_states, position
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply

_MOST_JUDGED_TOKENS = 256
_LEAST_EXAMPLES = 16
_UNFOLLOWED = "The LM does not seem to follow this instruction. Reword it, add --model.opposite, or give a larger LM."
_UNSEPARATED = "Check the labels, give more rows, or raise --data.max_tokens if the texts differ only later."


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
        if (best := max(probe.auroc for probe in fitted[-1])) < (needed := chance_auroc(*counts)):
            what = f"the rows labelled {label!r} from the others" if label else "the two replies of a pair apart"
            raise DataError(
                f"no layer of the LM tells {what}: the best has an AUROC of {best:.2f}, and chance reaches "
                f"{needed:.2f}. So there is no direction to steer along. {_UNFOLLOWED if instruction else _UNSEPARATED}"
            )
    place = max(range(states.shape[1]), key=lambda place: sum(own[place].auroc for own in fitted))
    return place, torch.stack([own[place].weights for own in fitted])
