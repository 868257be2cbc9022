"""`compare`: any ways of generating, beside the plain LM."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

from steerlet.api.assembly import assembled, generator
from steerlet.api.naming import Name, has_trained_steering, sorted_arguments
from steerlet.arguments import Arguments
from steerlet.console import notice, quiet_repeats
from steerlet.errors import UserError, require_at_least
from steerlet.evaluation import dexperts
from steerlet.evaluation.comparison import PLAIN, compare_generators, naming_arm
from steerlet.evaluation.damage import Damage
from steerlet.evaluation.instructions import INSTRUCTION, instruction_for
from steerlet.evaluation.report import Report, Table, rows_of
from steerlet.evaluation.settings import DEXPERTS_FLUENCY_LM, DEXPERTS_SAMPLING, SHARED_WITH_PLAIN, DamageSettings
from steerlet.evaluation.unfinished import delivering_unfinished
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import checked
from steerlet.generation.saved import Guide
from steerlet.guides.time_control.planner import Planner
from steerlet.guides.vector.guide import Vector
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm, sharing_lms
from steerlet.lm.variants import in_precision
from steerlet.models.devices import usual_precision


def _plain_lm(arm: Generator, shared: Mapping[str, Any]) -> FrozenLM:
    """An arm's LM, without what is the arm's own. For a plan, that is the LM that its decoder started from."""
    decoders = [one.guide.decoder for one in arm.guides if isinstance(one.guide, Planner)]
    lm = load_lm(decoders[0].lm_name, device=shared.get("device")) if decoders else arm.lm.origin or arm.lm
    has_own_precision = arm.options.precision and not shared.get("precision")
    if has_own_precision and lm.reload:
        return in_precision(lm, usual_precision(lm.device))
    return lm


def _plain_beside(first: Generator, shared: Mapping[str, Any], is_chat: bool) -> Generator:
    """The LM alone, sampled as `first` is."""
    common = (
        "samples",
        "top_k",
        "top_p",
        "temperature",
        "greedy",
        "seed",
        "chat",
        "min_p",
        "stop",
        "chat_template_kwargs",
    )
    options = {name: getattr(first.options, name) for name in common}
    options.update(chat=is_chat, max_new_tokens=first.resampler.new_tokens)
    options.update({name: shared[name] for name in (*SHARED_WITH_PLAIN, "precision") if name in shared})
    return generator(lm=_plain_lm(first, shared), **options)


def _instructed(
    plain: Generator, arms: Collection[Generator], judging: Mapping[str, Any], given: str | None
) -> Generator | None:
    """The baseline on a chat model, unless an arm has an instruction of its own."""
    wanted, options = judging.get("target") or judging.get("topic"), plain.options
    vectors = (one.guide for arm in arms for one in arm.guides if isinstance(one.guide, Vector))
    usual = wanted and instruction_for(wanted, is_topic=not judging.get("target"))
    asked = given or next(filter(None, (vector.instruction for vector in vectors)), usual)
    if not (asked and plain.lm.tokens.tokenizer.chat_template) or any(x.options.system != options.system for x in arms):
        return None
    notice(f"The row {INSTRUCTION!r} has the system prompt {asked!r}. For another, give an arm with --system.")
    return Generator(plain.lm, plain.guides, replace(options, system=" ".join(filter(None, [options.system, asked]))))


def _names_an_lm(arm: Arguments) -> bool:
    """Whether sorted arguments hold an LM, or a guide that was trained on one."""
    has_trained_guide = any(isinstance(guide, Guide) for guide, _ in arm.guides)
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
    """By name and strength. An arm that names no LM takes that of the first arm that does."""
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


def damage_table(
    arms: Mapping[str, Mapping[str, Any]], settings: DamageSettings, fluency_lm: str, **shared: Any
) -> Table:
    """The arms' damage alone, beside the plain LM's."""
    generators = {name: generator(**shared, **arm) for name, arm in arms.items()}
    first, device = next(iter(generators.values())), shared.get("device")
    plain = _plain_beside(first, shared, first.is_chat([""]))
    damage = Damage(settings, plain, load_lm(fluency_lm, device=device, precision="fp32"), device)
    return damage.table([{"method": name, **damage.of(one)} for name, one in {PLAIN: plain, **generators}.items()])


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
    if shared.pop("target", None) or shared.pop("topic", None):
        raise UserError("the DExperts protocol has its own targets. Leave out --target and --topic.")
    if given := shared.keys() & {field.name for field in fields(DamageSettings)}:
        raise UserError(f"the DExperts protocol has its own measures. Leave out --{min(given)}.")
    prompts, device = dexperts.labelled_prompts(source, split, max_prompts), shared.get("device")
    whole = {name: {**DEXPERTS_SAMPLING, **shared, **arm} for name, arm in arms.items()}
    for name in (name for name, arm in whole.items() if dexperts.toward(arm, "negative") == arm):
        notice(f"The arm {name!r} has no {{label}} or {{sign}}, so it writes the same for both targets.")
    sides = {label: _arms(dexperts.toward(whole, label), strengths, shared) for label in dexperts.OPPOSITE}
    first = next(iter(sides["positive"].values()))
    plain = _plain_beside(first, shared, first.is_chat(prompts["neutral"]))
    systems = {key: {label: side[key] for label, side in sides.items()} for key in sides["positive"]}
    return dexperts.run_protocol(
        prompts, {(PLAIN, None): dict.fromkeys(sides, plain), **systems}, device, judge, fluency_lm
    )


@sharing_lms()
def comparison(
    prompts: Any,
    arms: Mapping[str, Mapping[str, Any]],
    *,
    strengths: Sequence[float] = (),
    protocol: str | None = None,
    instruction: str | None = None,
    **shared: Any,
) -> Report:
    """`compare`'s report."""
    if protocol == "dexperts":
        return _dexperts(prompts, arms, strengths, **shared)
    if protocol or shared.keys() & {"split", "max_prompts"}:
        raise UserError("the only protocol is dexperts, and split and max_prompts go with it.")
    texts, device = checked(prompts), shared.get("device")
    if not texts or not all(isinstance(text, str) for text in texts):
        raise UserError("give a prompt or more, as text. A system prompt goes in an arm, or among what they share.")
    judges = ("target", "topic", "judge", "fluency_lm", *(field.name for field in fields(DamageSettings)))
    judging = {name: shared.pop(name) for name in judges if name in shared}
    generators = _arms({name: {**shared, **arm} for name, arm in arms.items()}, strengths, shared)
    baselines: dict[tuple[str, float | None], Generator] = {}
    first = next(iter(generators.values()))
    baselines[PLAIN, None] = plain = _plain_beside(first, shared, first.is_chat(texts))
    if instructed := _instructed(plain, generators.values(), judging, instruction):
        baselines[INSTRUCTION, None] = instructed
    return compare_generators(texts, {**baselines, **generators}, device, **judging)


def compare(
    prompts: Any, arms: Mapping[str, Mapping[str, Any]], *, report: Name | None = None, **arguments: Any
) -> list[dict[str, Any]]:
    """Give a row of control, fluency, diversity, speed and damage for the plain LM and for each arm.

    Args:
        prompts: One text or many.
        arms: Each arm's name, and its arguments for `generate`. One with no `lm` and no trained guide takes the LM
            of the first arm that has either.
        report: Where to write an HTML report. If an arm fails, the earlier ones are written there, and are the
            error's `rows`.
        arguments: `strengths` for each steered arm to run at; the `topic`, or the `target` label of a `judge`, that
            counts as on target, or as `judge` a function that says which of a list of texts are; `fluency_lm`;
            `damage`, `requests`, `questions`, `reply_tokens` and `subject_judge`, as the command's flags; and any
            arguments of `generate` that all arms share. With `protocol="dexperts"`, `prompts` is a labelled source,
            of which `split` and `max_prompts` choose a part.
    """
    with quiet_repeats(), delivering_unfinished(partial(rows_of, report=report)):
        return rows_of(comparison(prompts, arms, **arguments), report)
