"""Which requests meet a rule's condition, by PPLM's kind of head: a linear layer on the LM's mean hidden state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.data.rules import Rule
from steerlet.errors import DataError
from steerlet.guides.policy.rows import WrittenRow
from steerlet.guides.probe import FittedProbe, fit_probe, mean_states, position
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply
from steerlet.lm.residual import decoder_layers

_REQUEST_TOKENS = 128
_MOST_CHARACTERS_OF_A_TOKEN = 16
#: The depths that are tried, as shares of the LM's layers
_DEPTHS = (0.25, 0.5, 0.75)
_LEAST_REQUESTS = 16
_LEAST_AUROC = 0.85
#: Fitting takes the cube of the number of requests.
_MOST_REQUESTS = 2000


@dataclass(frozen=True)
class Head:
    """A condition's head, as an export holds it. Typical requests lie at 1 if they meet it, and otherwise at −1.

    Attributes:
        weights: One for each unit of the state after `layer`, and then the bias.
        false_alarms: Of the held-out requests that do not meet the condition: how many it takes to, and of how many.
        misses: The same for those that do meet it, and which it takes not to.
    """

    layer: int
    weights: list[float]
    false_alarms: Sequence[int]
    misses: Sequence[int]

    def positions(self, lm: FrozenLM, requests: Sequence[str]) -> list[float]:
        if not requests:
            return []
        states = _states(lm, requests, [self.layer])[:, 0]
        return position(torch.tensor(self.weights), states).tolist()


class FittedHead(NamedTuple):
    """A head, and each row's position under cross-validation, where a wrong label cannot vouch for itself."""

    head: Head
    positions: list[float]


def _states(lm: FrozenLM, requests: Sequence[str], layers: Sequence[int]) -> Tensor:
    """The requests' mean states, [requests, layers, width]. Capitals and a last stop are dropped, as people do."""
    texts = [request.strip().rstrip(".?!").lower() or "?" for request in requests]
    context = lm.tokens.context([]) + lm.tokens.encode(["Request:"])[0]
    most = min(_REQUEST_TOKENS, (lm.limit or 2 * _REQUEST_TOKENS) // 2)
    rows = []
    for text in texts:
        start = text[: _MOST_CHARACTERS_OF_A_TOKEN * most]  # So a huge request is not encoded whole.
        ids = lm.tokens.continuations([f" {start}"])[0]
        rows.append(ids[:most])
    order = sorted(range(len(rows)), key=lambda place: len(rows[place]))  # Like lengths need little padding.
    states = mean_states(lm, [Reply(context, rows[place]) for place in order], layers).cpu()
    return states[torch.tensor(order).argsort()]


def _refuse_too_few(rule: Rule, meets: Tensor) -> None:
    inside = int(meets.sum())
    outside = len(meets) - inside
    if min(inside, outside) < _LEAST_REQUESTS:
        raise DataError(
            f"the rule {rule.name!r} has {inside:,} different requests that meet its condition and {outside:,} that do "
            f"not, and it needs {_LEAST_REQUESTS} of each. Give a larger --model.writer, or requests of your own with "
            "a `rules` column as --data.source."
        )


def _refuse_an_unclear_condition(rule: Rule, fitted: FittedProbe, rows: Sequence[WrittenRow], meets: Tensor) -> None:
    if fitted.auroc >= _LEAST_AUROC:
        return
    least_typical = int(fitted.held_out.masked_fill(~meets, torch.inf).argmin())
    most_alike = int(fitted.held_out.masked_fill(meets, -torch.inf).argmax())
    raise DataError(
        f"the requests for the rule {rule.name!r} do not show its condition: a head tells them from the others with "
        f"an AUROC of {fitted.auroc:.2f}, and {_LEAST_AUROC} is needed. {rows[least_typical].prompt!r} is said to meet "
        f"it, and {rows[most_alike].prompt!r} not to. Make `when` say what such a request is about, see that no other "
        "rule's `when` says the same, or give a larger --model.writer."
    )


def fit_heads(lm: FrozenLM, rules: Sequence[Rule], rows: Sequence[WrittenRow]) -> dict[str, FittedHead]:
    """A head for each rule with a condition, by the rule's name. Of too many rows, only the first get positions."""
    conditional = [rule for rule in rules if rule.when]
    if not conditional:
        return {}
    rows = rows[:_MOST_REQUESTS]
    labels = {rule.name: torch.tensor([rule.name in row.rules for row in rows]) for rule in conditional}
    for rule in conditional:
        _refuse_too_few(rule, labels[rule.name])
    depth = len(decoder_layers(lm.model))
    layers = sorted({int(share * depth) for share in _DEPTHS})
    states = _states(lm, [row.prompt for row in rows], layers)

    heads = {}
    for rule in conditional:
        meets = labels[rule.name]
        probes = [fit_probe(of_layer, meets, torch.arange(len(rows))) for of_layer in states.unbind(1)]
        best = max(range(len(layers)), key=lambda place: probes[place].auroc)
        fitted = probes[best]
        _refuse_an_unclear_condition(rule, fitted, rows, meets)
        is_taken_to = fitted.held_out > 0
        false_alarms = [int(is_taken_to[~meets].sum()), int((~meets).sum())]
        misses = [int((~is_taken_to[meets]).sum()), int(meets.sum())]
        head = Head(layers[best], fitted.weights.tolist(), false_alarms, misses)
        heads[rule.name] = FittedHead(head, fitted.held_out.tolist())
    return heads
