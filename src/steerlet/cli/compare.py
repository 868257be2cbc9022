"""Compare ways of generating on the same prompts, and write report.html. The plain LM is always among them."""

import shlex
from pathlib import Path

from steerlet.cli.flags import add_model_flags
from steerlet.cli.generation_flags import add_generation_flags, generation_arguments
from steerlet.cli.reports import add_report_flags, changed, deliver, report_path
from steerlet.console import quiet_repeats
from steerlet.data.prompts import read_prompts
from steerlet.data.settings import SPLITS
from steerlet.errors import UserError
from steerlet.evaluation.settings import DEXPERTS_SAMPLING, FLUENCY_LM, SHARED_WITH_PLAIN, DamageSettings
from steerlet.parsing import new_parser


def command(args: list[str]) -> None:
    parser = new_parser("compare", __doc__)
    parser.add_argument("--prompts", metavar="FILE", required=True, help="One prompt a line, or a protocol's source.")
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
    inner, arms = new_parser("generate", None), {}
    add_generation_flags(inner)
    inner.set_defaults(DEXPERTS_SAMPLING if flags.protocol else {})
    for text in flags.arm:
        try:
            words = ["--chat"] * flags.chat + shlex.split(flags.shared) + shlex.split(text)
        except ValueError as error:
            raise UserError(f"the flags {text!r} cannot be read: {error}.") from None
        arms[text.replace("--", "")] = generation_arguments(inner.parse_args(words))
    shared = inner.parse_args(shlex.split(flags.shared))
    prompts = flags.prompts if flags.protocol else read_prompts(Path(flags.prompts).expanduser())
    path = report_path(flags, Path())

    from steerlet.api.comparing import comparison

    named: tuple[str, ...] = ("strengths", "topic", "target", "judge", "fluency_lm", "device", "trust_remote_code")
    named += ("protocol", "split", "max_prompts")
    given = {name: flags[name] for name in named if flags[name] is not None}
    given.update(changed(flags, DamageSettings))
    with quiet_repeats():
        report = comparison(prompts, arms, **given, **{name: shared[name] for name in SHARED_WITH_PLAIN})
    deliver(report, flags, path)
