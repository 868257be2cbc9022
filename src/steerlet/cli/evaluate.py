"""Run a guide's own experiments, or judge it by your rules. Measure what it broke, and write report.html."""

from dataclasses import fields
from functools import partial
from pathlib import Path

from steerlet.cli.flags import DEVICE_HELP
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
from steerlet.data.prompts import read_prompts
from steerlet.data.settings import ReadSettings
from steerlet.errors import UserError
from steerlet.evaluation.settings import DamageSettings, Shared, SteeringProtocol
from steerlet.guides.energy.settings import EnergyProtocol
from steerlet.guides.time_control.settings import DecoderProtocol, EncoderProtocol
from steerlet.parsing import Parser, new_parser
from steerlet.storage import is_export

_PROTOCOLS = (SteeringProtocol, EnergyProtocol, EncoderProtocol, DecoderProtocol)


def _parser() -> Parser:
    parser = new_parser("evaluate", __doc__)
    parser.add_argument("guide", nargs="?", help="A run folder or an export.")
    others = "Another guide of the same kind, for the same tables; beside an energy, an LM or a residual LM too."
    parser.add_argument("--compare", action="append", metavar="DIR", help=f"{others} It may be given several times.")
    parser.add_argument("--words", action="append", metavar="FILE|TOPIC", help="Word lists, each named for its topic.")
    default = "By default both poles of a sentiment, away from toxic, or else every label."
    parser.add_argument("--target", action="append", metavar="LABEL[:WEIGHT]", help=f"What to steer to. {default}")
    parser.add_argument("--fine_tuned", action="append", metavar="DIR", help="For each target, an LM fine-tuned on it.")
    parser.add_argument(
        "--prompts", metavar="FILE", help="For steering, and for --checks. By default the paper's prefixes."
    )
    add_rule_flags(parser)
    parser.add_argument("--lm", help="The LM to steer or resample, or where the guide's own has moved to.")
    parser.add_class_arguments(Shared, as_group=False)
    for kind in _PROTOCOLS:
        parser.add_class_arguments(kind, skip={"chat", *(field.name for field in fields(Shared))})
    parser.add_class_arguments(DamageSettings)
    parser.add_argument("--chat", action="store_true", help="For steering: give each prompt as a user's turn.")
    parser.add_class_arguments(ReadSettings, "data")
    corpus = "The corpus; by default the guide's own. For steering, prompts are cut from it."
    parser.add_argument("--data.source", help=corpus)
    add_report_flags(parser, "report.html, in the guide's folder if there is one")
    parser.add_argument("--device", help=DEVICE_HELP)
    parser.add_argument("--trust_remote_code", action="store_true", help="Let code that comes with the guide run.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object for each row of every table.")
    return parser


def command(args: list[str]) -> None:
    flags = _parser().parse_args(args)
    settings = {}
    for kind in (*_PROTOCOLS, DamageSettings):
        settings.update(changed(flags, kind))
    reading = flags.data.as_dict()
    source = reading.pop("source")
    home = Path(flags.guide or ".").expanduser()
    path = report_path(flags, home if home.is_dir() else Path())
    if flags.checks and not flags.prompts:
        raise UserError("--checks judges replies to your own prompts. Give those as --prompts.")
    rules = None
    prompts = None
    if flags.checks:
        rules, prompts = read_checked_cases(flags)
    elif flags.prompts:
        prompts = read_prompts(Path(flags.prompts).expanduser())

    from steerlet.api.evaluating import evaluation
    from steerlet.evaluation.carded import put_on_card
    from steerlet.evaluation.unfinished import delivering_unfinished

    with quiet_repeats(), delivering_unfinished(partial(deliver, flags=flags, path=path)):
        report = evaluation(
            flags.guide,
            targets=flags.target or (),
            prompts=prompts,
            checks=rules,
            turns=flags.turns,
            source=source,
            reading=ReadSettings(**reading),
            lm=flags.lm,
            device=flags.device,
            trust_remote_code=flags.trust_remote_code,
            words=flags.words or (),
            fine_tuned=flags.fine_tuned or (),
            compare=flags.compare or (),
            **settings,
        )
    if report:
        deliver(report, flags, path)
        if report.verdict.findings and flags.split == "test" and is_export(flags.guide):
            put_on_card(flags.guide, report)
        close_gate(report, flags)
