"""`compare`: any ways of generating, beside the plain LM and a system prompt."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

from steerlet.api.assembly import assembled, generator
from steerlet.api.naming import Name, has_trained_steering, sorted_arguments
from steerlet.arguments import Arguments
from steerlet.console import notice, quiet_repeats
from steerlet.data.cases import as_cases, with_examples
from steerlet.data.messages import Chat
from steerlet.data.rules import read_rules
from steerlet.errors import UserError, require_at_least
from steerlet.evaluation import dexperts
from steerlet.evaluation.baselines import baselines, long_enough_to_end
from steerlet.evaluation.checker import require_trust
from steerlet.evaluation.comparison import Comparison
from steerlet.evaluation.panels import Judging
from steerlet.evaluation.report import Report, rows_of
from steerlet.evaluation.runner import PLAIN, Arm, naming_arm, run_arms
from steerlet.evaluation.settings import DEXPERTS_FLUENCY_LM, DEXPERTS_SAMPLING, SHARED_WITH_PLAIN, DamageSettings
from steerlet.evaluation.unfinished import delivering_unfinished
from steerlet.evaluation.verdict import Role, Verdict
from steerlet.generation.generator import Generator
from steerlet.guide_base.saved import Guide
from steerlet.guides.time_control.planner import Planner
from steerlet.guides.vector.control import ControlVector
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm, sharing_lms
from steerlet.lm.variants import in_precision
from steerlet.models.devices import usual_precision

#: The options in which the plain LM follows the first arm, so that the two differ only in their guides
_AS_THE_FIRST_ARM = (
    "samples",
    "top_k",
    "top_p",
    "temperature",
    "greedy",
    "seed",
    "min_p",
    "stop",
    "chat_template_kwargs",
)


def _take(keywords: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Remove those of `names` that are among the keywords, and give them."""
    return {name: keywords.pop(name) for name in names if name in keywords}


def take_fields(keywords: dict[str, Any], dataclass: type) -> dict[str, Any]:
    """Remove the keywords that are fields of a dataclass, and give them."""
    return _take(keywords, [field.name for field in fields(dataclass)])


def _plain_lm(arm: Generator, shared: Mapping[str, Any]) -> FrozenLM:
    """An arm's LM, without what is the arm's own. For a plan, that is the LM that its decoder started from."""
    lm = arm.lm.origin or arm.lm
    for weighted in arm.guides:
        if isinstance(weighted.guide, Planner):
            lm = load_lm(weighted.guide.decoder.lm_name, device=shared.get("device"))
    has_own_precision = arm.options.precision and not shared.get("precision")
    if has_own_precision and lm.reload:
        return in_precision(lm, usual_precision(lm.device))
    return lm


def _plain_beside(first: Generator, shared: Mapping[str, Any], is_chat: bool) -> Generator:
    """The LM alone, sampled as `first` is."""
    options = {name: getattr(first.options, name) for name in _AS_THE_FIRST_ARM}
    options["chat"] = is_chat
    if first.has_set_length:
        options["max_new_tokens"] = first.resampler.new_tokens
    options.update({name: shared[name] for name in (*SHARED_WITH_PLAIN, "precision") if name in shared})
    return generator(lm=_plain_lm(first, shared), **options)


def _names_an_lm(arm: Arguments) -> bool:
    """Whether sorted arguments hold an LM, or a guide that was trained on one."""
    trained_guides = [guide for guide, _ in arm.guides if isinstance(guide, Guide)]
    has_trained_guide = any(not isinstance(guide, ControlVector) for guide in trained_guides)
    return bool(arm.lm is not None or has_trained_guide or arm.attribute or arm.energy or arm.plan or arm.residual)


def _at_each_strength(arm: Arguments, strengths: Sequence[float]) -> dict[float | None, Generator]:
    """An arm that steers, and names no strength of its own, runs at each of `strengths`."""
    steers = arm.words or arm.attribute or has_trained_steering(arm)
    is_swept = strengths and steers and arm.strength is None
    used: Sequence[float | None] = strengths if is_swept else [arm.strength]
    return {strength: assembled(sorted_arguments(replace(arm, strength=strength))) for strength in used}


def _arms(
    arms: Mapping[str, Any], strengths: Sequence[float], shared: Mapping[str, Any]
) -> dict[tuple[str, float | None], Generator]:
    """Each arm's generator, by its name and strength. One that names no LM takes the first that is named."""
    if not arms or PLAIN in arms:
        raise UserError(f"give an arm or more to compare, under names other than {PLAIN!r}.")
    for strength in strengths:
        require_at_least(0, strength=strength)
    arguments = {}
    for name, arm in arms.items():
        with naming_arm(name):
            arguments[name] = sorted_arguments(Arguments(**arm))

    with_lm = [name for name in arms if _names_an_lm(arguments[name])]
    without_lm = [name for name in arms if name not in with_lm]
    built: dict[str, dict[float | None, Generator]] = {}
    for name in with_lm:
        with naming_arm(name):
            built[name] = _at_each_strength(arguments[name], strengths)
    common_lm = None
    if with_lm and without_lm:
        leader = next(iter(built[with_lm[0]].values()))
        common_lm = _plain_lm(leader, shared)
    for name in without_lm:
        with naming_arm(name):
            built[name] = _at_each_strength(replace(arguments[name], lm=common_lm), strengths)

    generators = {}
    for name in arms:
        for strength_used, arm_generator in built[name].items():
            generators[name, strength_used] = arm_generator
    return generators


def damage_report(arms: Mapping[str, Mapping[str, Any]], judging: Judging, **shared: Any) -> Report:
    """The arms' damage alone, beside the plain LM's."""
    generators = {name: generator(**shared, **arm) for name, arm in arms.items()}
    first = next(iter(generators.values()))
    plain = _plain_beside(first, shared, first.is_chat([""]))
    damage = judging.panel(plain).damage
    assert damage is not None
    rows = []
    for name, arm_generator in {PLAIN: plain, **generators}.items():
        rows.append({"method": name, "arm": name, **damage.of(arm_generator).row})
    costs = [damage.of(arm_generator).cost(name) for name, arm_generator in generators.items()]
    return Report("Damage", {}, damage.parts(rows), verdict=Verdict([], costs, damage.notes))


def _dexperts(
    source: Any,
    arms: Mapping[str, Mapping[str, Any]],
    strengths: Sequence[float],
    split: str = "test",
    max_prompts: int | None = None,
    judge: str | None = None,
    fluency_lm: str = DEXPERTS_FLUENCY_LM,
    **shared: Any,
) -> Report:
    """The report of the DExperts benchmark (Liu et al., 2021), which runs each arm toward both sentiments."""
    unused = _take(shared, ("target", "topic", "checks", "turns"))
    if any(unused.values()):
        raise UserError("the DExperts protocol has its own targets. Leave out --target, --topic, --checks and --turns.")
    of_damage = take_fields(shared, DamageSettings)
    if of_damage:
        raise UserError(f"the DExperts protocol has its own measures. Leave out --{min(of_damage)}.")
    prompts = dexperts.labelled_prompts(source, split, max_prompts)

    templates = {}  # Each arm's keywords, in which {label} and {sign} are still to be filled in
    for name, arm in arms.items():
        templates[name] = {**DEXPERTS_SAMPLING, **shared, **arm}
        if dexperts.toward(templates[name], "negative") == templates[name]:
            notice(f"The arm {name!r} has no {{label}} or {{sign}}, so it writes the same for both targets.")
    by_target = {}
    for target in dexperts.OPPOSITE:
        by_target[target] = _arms(dexperts.toward(templates, target), strengths, shared)

    first = next(iter(by_target["positive"].values()))
    plain = _plain_beside(first, shared, first.is_chat(prompts["neutral"]))
    systems: dict[tuple[str, float | None], dict[str, Generator]] = {(PLAIN, None): dict.fromkeys(by_target, plain)}
    for key in by_target["positive"]:
        systems[key] = {target: generators[key] for target, generators in by_target.items()}
    return dexperts.run_protocol(prompts, systems, shared.get("device"), judge, fluency_lm)


def _take_judging(shared: dict[str, Any]) -> Judging:
    """Take the keywords of the judges out of those that the arms share."""
    checks = shared.pop("checks", None)
    if isinstance(checks, str | os.PathLike):
        rules = read_rules(checks)
    else:
        rules = checks or []
    trust_remote_code = shared.get("trust_remote_code", False)
    require_trust(rules, trust_remote_code)
    of_damage = take_fields(shared, DamageSettings)
    named = _take(shared, ("target", "topic", "judge", "fluency_lm"))
    return Judging(
        rules,
        **named,
        damage=DamageSettings(**of_damage),
        device=shared.get("device"),
        trust_remote_code=trust_remote_code,
    )


def _in_a_chat(arm: Generator) -> Generator:
    """The arm with its chat template on, unless the caller turned it off. Rules and conversations need replies."""
    has_template = arm.lm.tokens.tokenizer.chat_template
    return arm.with_options(chat=True) if has_template and arm.options.chat is None else arm


def _is_only_a_prompt(arm: Generator, plain: Generator) -> bool:
    return not arm.guides and arm.lm.fingerprint == plain.lm.fingerprint and arm.options.system != plain.options.system


def _instruction(judging: Judging, plain: Generator, arms: Collection[Generator]) -> str | None:
    """The baseline's system prompt. There is none where an arm has a prompt of its own, unless rules are judged."""
    if judging.rules:
        return judging.instruction
    if any(arm.options.system != plain.options.system for arm in arms):
        return None
    for arm in arms:
        for weighted in arm.guides:
            learned = getattr(weighted.guide, "instruction", None)  # The prompt that a guide stands in for
            if learned:
                return learned
    return judging.instruction


@sharing_lms()
def comparison(
    prompts: Any,
    arms: Mapping[str, Mapping[str, Any]],
    *,
    strengths: Sequence[float] = (),
    protocol: str | None = None,
    **shared: Any,
) -> Report:
    """`compare`'s report."""
    if protocol == "dexperts":
        return _dexperts(prompts, arms, strengths, **shared)
    if protocol or shared.keys() & {"split", "max_prompts"}:
        raise UserError("the only protocol is dexperts, and split and max_prompts go with it.")
    turns = shared.pop("turns", None) or "last"
    if turns not in ("last", "all"):
        raise UserError(f"turns is {turns!r}, but must be last or all.")
    all_turns = turns == "all"
    instruction = shared.pop("instruction", None)
    judging = _take_judging(shared)
    cases = with_examples(as_cases(prompts, judging.rules), judging.rules, all_turns)

    generators = _arms({name: {**shared, **arm} for name, arm in arms.items()}, strengths, shared)
    if judging.rules or all_turns or any(isinstance(case.prompt, Chat) for case in cases):
        generators = {key: _in_a_chat(arm) for key, arm in generators.items()}
    first = next(iter(generators.values()))
    plain = _plain_beside(first, shared, first.is_chat([case.prompt for case in cases]))
    instruction = instruction or _instruction(judging, plain, generators.values())
    all_arms = [arm for arm in baselines(plain, cases, instruction, all_turns) if arm.method not in arms]

    # A user's own system prompt is one more baseline, unless prompts are all that is compared.
    has_guides = not all(_is_only_a_prompt(arm, plain) for arm in generators.values())
    for (name, strength), arm_generator in generators.items():
        role: Role = "prompt" if has_guides and _is_only_a_prompt(arm_generator, plain) else "guide"
        all_arms.append(Arm(name, arm_generator, cases, strength, role=role, all_turns=all_turns))
    all_arms = long_enough_to_end(all_arms)
    return run_arms(Comparison(judging.panel(all_arms[0].generator)), all_arms)


def compare(
    prompts: Any, arms: Mapping[str, Mapping[str, Any]], *, report: Name | None = None, **arguments: Any
) -> list[dict[str, Any]]:
    """Give a row for each baseline and each arm. An arm's row has its `verdict`, and the tasks that it has `broken`.

    Args:
        prompts: Texts, conversations, or rows with a `prompt` or `messages`, and the `rules` that apply.
        arms: Each arm's name, and its arguments for `generate`. One with no `lm` and no trained guide takes the LM
            of the first arm that has either.
        report: Where to write an HTML report. If an arm fails, the earlier ones are written there, and are the
            error's `rows`.
        arguments: `checks`, a file of rules; `turns`; `strengths` for each steered arm to run at; the `topic`, or the
            `target` label of a `judge`, that counts as on target, or as `judge` a function that says which of a list
            of texts are; `fluency_lm`; `damage`, `requests`, `questions`, `reply_tokens` and `subject_judge`, as the
            command's flags; and any arguments of `generate` that all arms share. With `protocol="dexperts"`,
            `prompts` is a labelled source, of which `split` and `max_prompts` choose a part.
    """
    with quiet_repeats(), delivering_unfinished(partial(rows_of, report=report)):
        return rows_of(comparison(prompts, arms, **arguments), report)
