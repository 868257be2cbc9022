"""What every evaluation gives: tables, plots and texts. report.html is one file that needs nothing else."""

import base64
import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from steerlet.console import notice, printable
from steerlet.evaluation.verdict import Verdict
from steerlet.storage import local_path, write_text


@dataclass(frozen=True)
class Table:
    """A report's table. `formats` names the columns, each with its format. A measure's interval is shown beside it."""

    title: str
    rows: list[dict[str, Any]]
    formats: dict[str, str]
    note: str = ""
    is_detail: bool = False  # Left out of the terminal

    def _has_values(self, name: str) -> bool:
        return any(row.get(name) is not None for row in self.rows)

    @property
    def columns(self) -> list[str]:
        """The names of the columns that are not empty."""
        return [name for name in self.formats if self._has_values(name)]

    @property
    def flat_rows(self) -> list[dict[str, Any]]:
        """The rows with this table's columns alone, and no intervals, as a dashboard takes them."""
        columns = self.columns
        rows = []
        for row in self.rows:
            rows.append({name: row.get(name) for name in columns})
        return rows

    def show(self) -> None:
        """Print the table."""
        columns = [Column(Text(printable(name)), no_wrap=True) for name in self.columns]
        shown = RichTable(*columns, box=box.SIMPLE)
        for row in self.rows:
            cells = [Text(printable(self.cell(row, name))) for name in self.columns]
            shown.add_row(*cells)
        print(printable(f"{self.title}. {self.note}"))
        Console(width=400).print(shown)  # So wide that no column is cut

    def value(self, row: dict[str, Any], name: str) -> str:
        """A row's value in that column, as text."""
        if row.get(name) is None:
            return ""
        return format(row[name], self.formats[name])

    def interval(self, row: dict[str, Any], name: str) -> str:
        """That value's interval in brackets, if it has one."""
        ends = [format(end, self.formats[name]) for end in row.get(f"{name}_interval", [])]
        if not ends or row.get(name) is None:
            return ""
        is_signed = self.formats[name].startswith("+")
        separator = " to " if is_signed else "–"  # A dash would be hard to read between signs.
        return f"({separator.join(ends)})"

    def cell(self, row: dict[str, Any], name: str) -> str:
        """The value and its interval."""
        value = self.value(row, name)
        interval = self.interval(row, name)
        return f"{value} {interval}" if interval else value


@dataclass(frozen=True)
class Plot:
    """A report's plot: a matplotlib `figure`, with a caption as its `note`."""

    title: str
    figure: Any
    note: str

    @property
    def url(self) -> str:
        """The figure as a data URL, so that the report needs no other file."""
        import matplotlib.text  # Here, so that a report with no plot need not import it.

        for label in self.figure.findobj(matplotlib.text.Text):
            label.set_text(printable(label.get_text()))
        image = io.BytesIO()
        self.figure.savefig(image, format="svg")
        return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


@dataclass(frozen=True)
class Passage:
    """A sample in a report. `pieces` are its text, each with the nats by which steering raised it."""

    label: str
    prompt: str
    pieces: list[tuple[str, float]]


@dataclass(frozen=True)
class Texts:
    """A report's samples, with each group side by side. If it `is_folded`, all but the first few are behind a click."""

    title: str
    groups: list[list[Passage]]
    note: str = ""
    is_folded: bool = False


Part = Table | Plot | Texts


@dataclass(frozen=True)
class Report:
    """The result of an evaluation. `facts` say what was run, such as the LM and the judges."""

    title: str
    facts: dict[str, Any]
    parts: list[Part]
    warnings: list[str] = field(default_factory=list)
    verdict: Verdict = field(default_factory=Verdict)

    @property
    def tables(self) -> list[Table]:
        return [part for part in self.parts if isinstance(part, Table)]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The tables' rows, each once, though several tables may show the same. A guide's row has its `verdict`."""
        rows = []
        seen = set()
        for table in self.tables:
            if id(table.rows) in seen:
                continue
            seen.add(id(table.rows))
            for row in table.rows:
                rows.append({**row, "table": table.title})
                if row.get("arm") in self.verdict.arms:
                    rows[-1]["verdict"] = self.verdict.as_json(row["arm"])
        return rows

    def followed_by(self, other: "Report") -> "Report":
        """This report and another as one, under this one's title."""
        warnings = list(dict.fromkeys(self.warnings + other.warnings))
        facts = self.facts | other.facts
        return Report(self.title, facts, self.parts + other.parts, warnings, self.verdict + other.verdict)

    def show(self) -> None:
        """Print the verdict, and then the facts and the main tables."""
        if self.verdict.arms:
            reasons = [f"  - {printable(reason)}" for reason in self.verdict.reasons]
            print("Verdict", *map(printable, self.verdict.decisions), sep="\n")
            print(*reasons, sep="\n", end="\n\n")
        facts = "; ".join(f"{name}: {fact}" for name, fact in self.facts.items())
        print(printable(facts), end="\n\n")
        for table in self.tables:
            if not table.is_detail:
                table.show()

    def write(self, path: Path) -> None:
        """Write the report as HTML. All text is escaped: its markup, and its control characters."""
        template = jinja2.Template(Path(__file__).with_suffix(".html").read_text("utf-8"), autoescape=True)
        write_text(path, printable(template.render(report=self)))


def rows_of(result: Report | None, report: str | os.PathLike[str] | None) -> list[dict[str, Any]]:
    """A result's rows, as the library returns them. It tells the warnings, and writes the HTML file `report`."""
    if result is None:
        return []
    for warning in result.warnings:
        notice(warning)
    if report is not None:
        result.write(local_path(report, "report"))
    return result.rows
