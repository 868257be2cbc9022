"""What `evaluate` and `compare` do with a report: print its tables, write its HTML, and send it to W&B."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from steerlet.console import notice, printable
from steerlet.errors import UserError
from steerlet.parsing import Parser
from steerlet.storage import local_path


def add_report_flags(parser: Parser, default: str) -> None:
    parser.add_argument("--report", metavar="FILE", help=f"Where the HTML goes. By default {default}.")
    parser.add_argument("--wandb", metavar="PROJECT", help="Send the report and its tables to this W&B project too.")


def changed(flags: Namespace, kind: Any) -> dict[str, Any]:
    """The fields of a dataclass whose flags are not at their defaults. They are checked before any model is loaded."""
    own = {field.name: flags[field.name] for field in fields(kind) if flags[field.name] != field.default}
    kind(**own)
    return own


def report_path(flags: Namespace, home: Path) -> Path:
    path = local_path(flags.report, "--report") if flags.report else home / "report.html"
    if path.is_dir():
        raise UserError(f"--report {path} is a folder. Name a file, such as {path / 'report.html'}.")
    return path


def deliver(report: Any, flags: Namespace, path: Path) -> None:
    """The tables come first, so that they are not lost if the file cannot be written."""
    if flags.json:
        print("\n".join(map(json.dumps, report.rows)))
    else:
        print(printable("; ".join(f"{name}: {fact}" for name, fact in report.facts.items())), end="\n\n")
    for table in (table for table in report.tables if not table.is_detail and not flags.json):
        shown = Table(*(Column(Text(printable(name)), no_wrap=True) for name in table.columns), box=box.SIMPLE)
        for row in table.rows:
            shown.add_row(*(Text(printable(table.cell(row, name))) for name in table.columns))
        print(printable(f"{table.title}. {table.note}"))
        Console(width=400).print(shown)
    for warning in report.warnings:
        notice(warning)
    report.write(path)
    notice(f"The report is in {path}.")
    if flags.wandb:
        from steerlet.callbacks.wandb_logger import send_report

        send_report(flags.wandb, path, {table.title: table.rows for table in report.tables})
