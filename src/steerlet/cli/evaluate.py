"""Run PPLM's experiments on a head or on word lists, with outside judges, and write report.html."""

import json
from dataclasses import asdict, fields
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from steerlet.cli.parsing import new_parser
from steerlet.console import notice
from steerlet.data.prompts import read_prompts
from steerlet.data.settings import ReadSettings
from steerlet.errors import UserError
from steerlet.evaluation.settings import Protocol


def command(args: list[str]) -> None:
    parser = new_parser("evaluate", __doc__)
    parser.add_argument("guide", nargs="?", help="A head's run folder or export.")
    parser.add_argument("--words", action="append", metavar="FILE|TOPIC", help="Word lists, each named for its topic.")
    default = "By default both poles of a sentiment, away from toxic, or else every label."
    parser.add_argument("--target", action="append", metavar="LABEL[:WEIGHT]", help=f"What to steer to. {default}")
    parser.add_argument("--fine_tuned", action="append", metavar="DIR", help="For each target, an LM fine-tuned on it.")
    parser.add_argument("--prompts", metavar="FILE", help="By default the paper's prefixes.")
    parser.add_argument("--lm", help="The LM to steer. By default the head's.")
    parser.add_class_arguments(Protocol, as_group=False)
    parser.add_class_arguments(ReadSettings, "data")
    parser.add_argument(
        "--data.source", help="Cut prompts from this corpus: to steer away from a label, from its rows."
    )
    parser.add_argument(
        "--report", metavar="FILE", help="By default report.html, in the head's folder if there is one."
    )
    parser.add_argument("--device", help="Where models run. By default, a CUDA GPU if there is one.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object a line, for each target as well.")
    flags = parser.parse_args(args)
    protocol = Protocol(**{field.name: flags[field.name] for field in fields(Protocol)})
    reading = flags.data.as_dict()
    source = reading.pop("source")
    home = Path(flags.guide).expanduser() if flags.guide else Path()
    report = Path(flags.report).expanduser() if flags.report else (home if home.is_dir() else Path()) / "report.html"
    if report.is_dir():
        raise UserError(f"--report {report} is a folder. Name a file, such as {report / 'report.html'}.")
    prompts = flags.prompts and read_prompts(Path(flags.prompts).expanduser())

    from steerlet.evaluation.measures import MEASURES, shown
    from steerlet.evaluation.steering import evaluate

    rows = evaluate(
        flags.guide,
        words=flags.words or (),
        targets=flags.target or (),
        fine_tuned=flags.fine_tuned or (),
        prompts=prompts,
        source=source,
        reading=ReadSettings(**reading),
        lm=flags.lm,
        report=report,
        device=flags.device,
        **asdict(protocol),
    )
    if flags.json:
        print("\n".join(map(json.dumps, rows)))
    else:
        table = Table("method", "strength", "samples", *MEASURES, box=box.SIMPLE)
        for row in (row for row in rows if row["target"] is None):
            strength = "" if row["strength"] is None else f"{row['strength']:g}"
            table.add_row(row["method"], strength, str(row["samples"]), *(Text(shown(row, name)) for name in MEASURES))
        Console(width=140).print(table)
    notice(f"The report is in {report}.")
