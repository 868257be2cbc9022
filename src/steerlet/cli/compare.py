"""Compare ways of generating with the plain LM and a system prompt, give a verdict, and write report.html."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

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
from steerlet.parsing import Parser, new_parser

#: The flags that go to `comparison` as they are
_KEYWORDS = (
    "strengths",
    "topic",
    "target",
    "judge",
    "fluency_lm",
    "device",
    "trust_remote_code",
    "protocol",
    "split",
    "max_prompts",
    "turns",
)


def _words(flags: str) -> list[str]:
    """Flags in one string, split as a shell would."""
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise UserError(f"the flags {flags!r} cannot be read: {error}.") from None


def _parser() -> Parser:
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
    return parser


def _arms_and_shared(flags: Namespace) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Each arm's keywords of `generate`, by the arm's name, and those of --shared that the plain LM gets too."""
    parser = new_parser("generate", None)
    add_generation_flags(parser)
    if flags.protocol:
        parser.set_defaults(DEXPERTS_SAMPLING)
    shared_words = _words(flags.shared)
    if flags.chat:
        shared_words.insert(0, "--chat")

    arm_words = [_words(text) for text in dict.fromkeys(flags.arm)]  # An arm that is given twice runs once.
    names = numbered_apart(name_of_flags(words) for words in arm_words)
    arms = {}
    for name, words in zip(names, arm_words, strict=True):
        arms[name] = generation_arguments(parser.parse_args(shared_words + words))
    shared_flags = parser.parse_args(shared_words)
    return arms, {name: shared_flags[name] for name in SHARED_WITH_PLAIN}


def command(args: list[str]) -> None:
    flags = _parser().parse_args(args)
    arms, shared = _arms_and_shared(flags)
    if flags.gate and (flags.protocol or not (flags.checks or flags.target or flags.topic)):
        raise UserError("--gate needs a verdict. Give --checks, --target or --topic, and no --protocol.")
    if flags.protocol:  # It reads its own source.
        rules = flags.checks
        cases = flags.prompts
    else:
        rules, cases = read_checked_cases(flags)
    path = report_path(flags, Path())

    from steerlet.api.comparing import comparison
    from steerlet.evaluation.unfinished import delivering_unfinished

    keywords = {name: flags[name] for name in _KEYWORDS if flags[name] is not None}
    keywords.update(changed(flags, DamageSettings))
    with quiet_repeats(), delivering_unfinished(partial(deliver, flags=flags, path=path)):
        report = comparison(cases, arms, checks=rules, **keywords, **shared)
    deliver(report, flags, path)
    close_gate(report, flags)
