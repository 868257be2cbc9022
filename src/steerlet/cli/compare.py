"""Compare ways of generating on the same prompts, and write report.html. The plain LM is always among them."""

import shlex
from pathlib import Path

from steerlet.cli.flags import add_model_flags
from steerlet.cli.generation_flags import add_generation_flags, generation_arguments
from steerlet.cli.reports import add_report_flags, deliver, report_path
from steerlet.console import quiet_repeats
from steerlet.data.prompts import read_prompts
from steerlet.errors import UserError
from steerlet.evaluation.settings import FLUENCY_LM
from steerlet.parsing import new_parser


def command(args: list[str]) -> None:
    parser = new_parser("compare", __doc__)
    parser.add_argument("--prompts", metavar="FILE", required=True, help="One prompt a line.")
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
    parser.add_argument("--fluency_lm", default=FLUENCY_LM, help="The LM under which perplexity is measured.")
    add_report_flags(parser, "report.html")
    add_model_flags(parser)
    flags = parser.parse_args(args)
    inner, arms = new_parser("generate", None), {}
    add_generation_flags(inner)
    for text in flags.arm:
        try:
            words = shlex.split(flags.shared) + shlex.split(text)
        except ValueError as error:
            raise UserError(f"the flags {text!r} cannot be read: {error}.") from None
        arms[text.replace("--", "")] = generation_arguments(inner.parse_args(words))
    prompts, path = read_prompts(Path(flags.prompts).expanduser()), report_path(flags, Path())

    from steerlet.api import comparison

    named = ("strengths", "topic", "target", "judge", "fluency_lm", "device", "trust_remote_code")
    with quiet_repeats():
        report = comparison(prompts, arms, **{name: flags[name] for name in named})
    deliver(report, flags, path)
