"""A vector's own probes, which judge steered samples while it is chosen."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.errors import DataError
from steerlet.generation.prompts import neutral_context
from steerlet.guides.probe import chance_auroc, fit_probe, mean_states, position
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply

_MOST_JUDGED_TOKENS = 256
#: At each end of a direction
_LEAST_EXAMPLES = 16
_UNFOLLOWED = "The LM does not seem to follow this instruction. Reword it, add --model.opposite, or give a larger LM."
_UNSEPARATED = "Check the labels, give more rows, or raise --data.max_tokens if the texts differ only later."


def probe_judge(probe: Tensor, layer: int, is_chat: bool, lm: FrozenLM) -> Callable[[list[str]], list[bool]]:
    """A function that says which texts lie on the positive side of `probe` [width + 1], which reads that layer."""
    context = neutral_context(lm.tokens, is_chat)
    limit = lm.limit or 2 * _MOST_JUDGED_TOKENS
    most_tokens = min(_MOST_JUDGED_TOKENS, limit - len(context))

    def judge(texts: list[str]) -> list[bool]:
        replies = [Reply(context, ids[:most_tokens]) for ids in lm.tokens.continuations(texts)]
        features = mean_states(lm, replies, [layer])[:, 0]  # [texts, width]
        return (position(probe.to(features), features) > 0).tolist()

    return judge


class BestProbes(NamedTuple):
    """The index of the best layer among those that were tried, and its probes' `weights` [directions, width + 1]."""

    layer_index: int
    weights: Tensor


def _require_examples(targets: int, others: int, label: str | None, instruction: str | None) -> None:
    if min(targets, others) >= _LEAST_EXAMPLES:
        return
    if label:
        unit = "rows for each label"
        present = f"{targets:,} labelled {label!r} and {others:,} others"
    else:
        unit = "prompts" if instruction else "pairs"
        present = f"{targets:,}"
    raise DataError(f"a vector needs {_LEAST_EXAMPLES} training {unit}, and there are {present}. Give hundreds.")


def _require_separation(best_auroc: float, by_chance: float, label: str | None, instruction: str | None) -> None:
    if best_auroc < by_chance:
        ends = f"the rows labelled {label!r} from the others" if label else "the two replies of a pair apart"
        advice = _UNFOLLOWED if instruction else _UNSEPARATED
        raise DataError(
            f"no layer of the LM tells {ends}: the best has an AUROC of {best_auroc:.2f}, and chance reaches "
            f"{by_chance:.2f}. So there is no direction to steer along. {advice}"
        )


def best_probes(states: Tensor, is_target: Tensor, labels: Sequence[str | None], instruction: str | None) -> BestProbes:
    """The probes of the layer that best separates the directions' ends. A direction that none separates is refused.

    `states` is [replies, layers, width], and `is_target` [replies, directions]. `labels` names each direction. With
    no label, the replies are pairs.
    """
    replies_in_an_example = 1 if labels[0] else 2
    examples = torch.arange(len(states)) // replies_in_an_example  # A pair stays in one fold of the cross-validation.
    probes_by_direction = []
    for label, is_at_end in zip(labels, is_target.T, strict=True):
        targets = int(is_at_end.sum())
        others = len(is_at_end) - targets
        _require_examples(targets, others, label, instruction)
        probes = [fit_probe(layer_states, is_at_end, examples) for layer_states in states.unbind(1)]
        best_auroc = max(probe.auroc for probe in probes)
        _require_separation(best_auroc, chance_auroc(targets, others), label, instruction)
        probes_by_direction.append(probes)

    def total_auroc(layer_index: int) -> float:
        return sum(probes[layer_index].auroc for probes in probes_by_direction)

    best = max(range(states.shape[1]), key=total_auroc)
    return BestProbes(best, torch.stack([probes[best].weights for probes in probes_by_direction]))
