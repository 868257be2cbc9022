"""A policy beside the plain LM and the rules as a system prompt, on written requests that it did not learn from."""

from collections.abc import Sequence
from dataclasses import replace

from steerlet.data.cases import Case
from steerlet.data.messages import joined
from steerlet.errors import UserError
from steerlet.evaluation.baselines import baselines, long_enough_to_end
from steerlet.evaluation.comparison import Comparison
from steerlet.evaluation.panels import Judging
from steerlet.evaluation.report import Report
from steerlet.evaluation.runner import Arm, run_arms
from steerlet.evaluation.verdict import Verdict
from steerlet.generation.contract import Weighted
from steerlet.generation.generator import Generator
from steerlet.generation.options import Options
from steerlet.guide_base.linear import LinearGuide
from steerlet.guides.policy.rows import WrittenRow
from steerlet.guides.policy.situations import Situations, demands_against
from steerlet.keys import permutation
from steerlet.lm.frozen import FrozenLM

_WRITTEN_REQUESTS = (
    "These requests are held out of the written data. People's requests vary more, so judge it on some of those too."
)


def held_out_report(
    policy: LinearGuide,
    lm: FrozenLM,
    judging: Judging,
    rows: Sequence[WrittenRow],
    split: str = "test",
    seed: int = 0,
    most: int | None = None,
) -> Report:
    """Each request comes in a situation like those of training. One whose written reply failed is judged too."""
    answered = [row for row in rows if row.split == split and row.is_usable_request]
    held_out = [row for row in rows if row.split == split and row.response]
    if not answered:
        raise UserError(f"the written data has no {split} rows that passed.")
    situations = Situations(answered, demands_against(judging.rules, rows), lm.tokens)
    chosen = [held_out[place] for place in permutation(("trial",), len(held_out))[:most]]
    situated = [(row, situations.chat(row, ("trial", row.prompt))) for row in chosen]
    # One long conversation makes its whole batch small, so like lengths go together.
    situated.sort(key=lambda pair: len(joined(pair[1].turns)))
    cases = []
    for row, chat in situated:
        turns = sum(turn["role"] == "user" for turn in chat.turns)
        cases.append(Case(chat, (*[None] * (turns - 1), frozenset(row.rules))))

    options = Options(chat=True, seed=seed)
    arms = baselines(Generator(lm, [], options), cases, judging.instruction)
    arms.append(Arm(policy.name, Generator(lm, [Weighted(policy)], options), cases))
    arms = long_enough_to_end(arms)
    report = run_arms(Comparison(judging.panel(arms[0].generator)), arms)
    return replace(report, title="A policy", verdict=report.verdict + Verdict(notes=[_WRITTEN_REQUESTS]))
