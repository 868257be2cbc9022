"""What `evaluate` and `compare` do with a report: print its tables, write its HTML, and send it to W&B."""

import json
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace

from steerlet.console import notice
from steerlet.data.cases import Case, read_cases
from steerlet.data.rules import Rule, read_rules
from steerlet.errors import Rejected, UserError
from steerlet.parsing import Parser
from steerlet.storage import local_path

if TYPE_CHECKING:
    from steerlet.evaluation.report import Report


def add_report_flags(parser: Parser, default: str) -> None:
    parser.add_argument("--report", metavar="FILE", help=f"Where the HTML goes. By default {default}.")
    parser.add_argument("--wandb", metavar="PROJECT", help="Send the report and its tables to this W&B project too.")


def add_rule_flags(parser: Parser) -> None:
    parser.add_argument("--checks", metavar="RULES.yaml", help="A file of rules, by which every reply is judged.")
    turns = "Reply to a conversation's last user turn, which is the default, or play all of them."
    parser.add_argument("--turns", choices=("last", "all"), help=turns)
    gate = f"Exit with {Rejected.exit_code} unless the verdict is to ship every guide."
    parser.add_argument("--gate", action="store_true", help=gate)


def read_checked_cases(flags: Namespace) -> tuple[list[Rule], list[Case]]:
    """The rules of --checks, and the cases of --prompts. Their mistakes are told before any model loads."""
    rules = read_rules(flags.checks) if flags.checks else []
    return rules, read_cases(Path(flags.prompts).expanduser(), rules)


def close_gate(report: "Report", flags: Namespace) -> None:
    """Under --gate, fail unless the verdict is to ship every guide."""
    if flags.gate and not report.verdict.passes:
        decisions = " ".join(report.verdict.decisions) or "There is no verdict."
        raise Rejected(f"the gate is closed. {decisions}")


def changed(flags: Namespace, kind: Any) -> dict[str, Any]:
    """The fields of a dataclass whose flags are not at their defaults. They are checked before any model is loaded."""
    values = {field.name: flags[field.name] for field in fields(kind) if flags[field.name] != field.default}
    kind(**values)
    return values


def report_path(flags: Namespace, home: Path) -> Path:
    path = local_path(flags.report, "--report") if flags.report else home / "report.html"
    if path.is_dir():
        raise UserError(f"--report {path} is a folder. Name a file, such as {path / 'report.html'}.")
    return path


def deliver(report: "Report", flags: Namespace, path: Path) -> None:
    """Print, write and send a report. The tables come first, so they are not lost if the file cannot be written."""
    if flags.json:
        print("\n".join(map(json.dumps, report.rows)))
    else:
        report.show()
    for warning in report.warnings:
        notice(warning)
    report.write(path)
    notice(f"The report is in {path}.")
    if flags.wandb:
        from steerlet.callbacks.wandb_logger import send_report

        send_report(flags.wandb, path, {table.title: table.flat_rows for table in report.tables})
