"""Compare ways of generating with the plain LM and a system prompt, give a verdict, and write report.html."""

import shlex
from functools import partial
from pathlib import Path

from steerlet.cli.flags import add_model_flags
from steerlet.cli.generation_flags import add_generation_flags, generation_arguments
from steerlet.cli.reports import (
    add_report_flags,
    add_rule_flags,
    changed,
    close_gate,
    deliver,
    read_checked_cases,
    report_path,
)
from steerlet.console import quiet_repeats
from steerlet.data.settings import SPLITS
from steerlet.errors import UserError
from steerlet.evaluation.names import name_of_flags, numbered_apart
from steerlet.evaluation.settings import DEXPERTS_SAMPLING, FLUENCY_LM, SHARED_WITH_PLAIN, DamageSettings
from steerlet.parsing import new_parser


def _words(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise UserError(f"the flags {flags!r} cannot be read: {error}.") from None


def command(args: list[str]) -> None:
    parser = new_parser("compare", __doc__)
    prompts = "One prompt a line; rows with a prompt or messages, and the rules that apply; or a protocol's source."
    parser.add_argument("--prompts", metavar="FILE", required=True, help=prompts)
    add_rule_flags(parser)
    standard = "Run the sentiment benchmark of DExperts. In an arm, {label} and {sign} stand for each direction."
    parser.add_argument("--protocol", choices=("dexperts",), help=standard)
    parser.add_argument("--split", choices=SPLITS, help="The protocol's split. By default test; tune on validation.")
    parser.add_argument("--max_prompts", type=int, help="Run the protocol on a seeded sample of this many prompts.")
    arm = 'Flags of `generate`, in quotes, such as "--words weather". Give it once for each way of generating.'
    parser.add_argument("--arm", action="append", metavar="FLAGS", required=True, help=arm)
    parser.add_argument("--shared", metavar="FLAGS", default="", help='Flags for every arm, such as "--samples 4".')
    parser.add_argument(
        "--strengths", type=tuple[float, ...], default=(), help="Run each steered arm at each of these."
    )
    parser.add_argument("--topic", help="A text is on target when this is the nearest topic, by sentence embeddings.")
    parser.add_argument("--target", metavar="LABEL", help="A text is on target when the judge gives it this label.")
    parser.add_argument(
        "--judge", help="A classifier, a head or a sentence encoder. Sentiment and topics have defaults."
    )
    fluency = f"The LM under which perplexity is measured. By default {FLUENCY_LM}, and for the protocol its XL."
    parser.add_argument("--fluency_lm", help=fluency)
    parser.add_class_arguments(DamageSettings)
    parser.add_argument("--chat", action="store_true", help="Give each prompt as a user's turn, in every arm.")
    add_report_flags(parser, "report.html")
    add_model_flags(parser)
    flags = parser.parse_args(args)
    inner = new_parser("generate", None)
    add_generation_flags(inner)
    inner.set_defaults(DEXPERTS_SAMPLING if flags.protocol else {})
    shared_words = ["--chat"] * flags.chat + _words(flags.shared)
    arm_words = [_words(text) for text in dict.fromkeys(flags.arm)]
    names = numbered_apart(map(name_of_flags, arm_words))
    arms = {}
    for name, words in zip(names, arm_words, strict=True):
        arms[name] = generation_arguments(inner.parse_args(shared_words + words))
    shared = inner.parse_args(shared_words)
    if flags.gate and (flags.protocol or not (flags.checks or flags.target or flags.topic)):
        raise UserError("--gate needs a verdict. Give --checks, --target or --topic, and no --protocol.")
    rules, cases = (flags.checks, flags.prompts) if flags.protocol else read_checked_cases(flags)
    path = report_path(flags, Path())

    from steerlet.api.comparing import comparison
    from steerlet.evaluation.unfinished import delivering_unfinished

    named: tuple[str, ...] = ("strengths", "topic", "target", "judge", "fluency_lm", "device", "trust_remote_code")
    named += ("protocol", "split", "max_prompts", "turns")
    given = {name: flags[name] for name in named if flags[name] is not None}
    given.update(changed(flags, DamageSettings))
    with quiet_repeats(), delivering_unfinished(partial(deliver, flags=flags, path=path)):
        report = comparison(cases, arms, checks=rules, **given, **{name: shared[name] for name in SHARED_WITH_PLAIN})
    deliver(report, flags, path)
    close_gate(report, flags)
