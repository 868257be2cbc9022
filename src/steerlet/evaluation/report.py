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
    """`formats` names the columns, each with its number format. A measure's interval is shown beside it."""

    title: str
    rows: list[dict[str, Any]]
    formats: dict[str, str]
    note: str = ""
    is_detail: bool = False  # Left out of the terminal

    @property
    def columns(self) -> list[str]:
        return [name for name in self.formats if any(row.get(name) is not None for row in self.rows)]

    @property
    def flat_rows(self) -> list[dict[str, Any]]:
        """Its own columns, with no intervals, as a dashboard takes them."""
        return [{name: row.get(name) for name in self.columns} for row in self.rows]

    def show(self) -> None:
        columns = [Column(Text(printable(name)), no_wrap=True) for name in self.columns]
        shown = RichTable(*columns, box=box.SIMPLE)
        for row in self.rows:
            shown.add_row(*(Text(printable(self.cell(row, name))) for name in self.columns))
        print(printable(f"{self.title}. {self.note}"))
        Console(width=400).print(shown)

    def value(self, row: dict[str, Any], name: str) -> str:
        return "" if row.get(name) is None else f"{row[name]:{self.formats[name]}}"

    def interval(self, row: dict[str, Any], name: str) -> str:
        dash = " to " if self.formats[name].startswith("+") else "–"
        ends = dash.join(f"{end:{self.formats[name]}}" for end in row.get(f"{name}_interval", []))
        return f"({ends})" if ends and row.get(name) is not None else ""

    def cell(self, row: dict[str, Any], name: str) -> str:
        return " ".join(filter(None, (self.value(row, name), self.interval(row, name))))


@dataclass(frozen=True)
class Plot:
    title: str
    figure: Any
    note: str

    @property
    def url(self) -> str:
        import matplotlib.text  # Here, so that a report with no plot need not import it.

        for label in self.figure.findobj(matplotlib.text.Text):
            label.set_text(printable(label.get_text()))
        image = io.BytesIO()
        self.figure.savefig(image, format="svg")
        return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


@dataclass(frozen=True)
class Passage:
    """`pieces` are its text, each with the nats by which steering raised it."""

    label: str
    prompt: str
    pieces: list[tuple[str, float]]


@dataclass(frozen=True)
class Texts:
    """Each group's passages are shown side by side. If it `is_folded`, all but the first few are behind a click."""

    title: str
    groups: list[list[Passage]]
    note: str = ""
    is_folded: bool = False


Part = Table | Plot | Texts


@dataclass(frozen=True)
class Report:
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
        """Each once, though several tables may show columns of the same rows. A guide's row has its `verdict`."""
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
        """Both as one, under this one's title."""
        warnings = list(dict.fromkeys(self.warnings + other.warnings))
        facts = {**self.facts, **other.facts}
        return Report(self.title, facts, self.parts + other.parts, warnings, self.verdict + other.verdict)

    def show(self) -> None:
        """On the terminal: the verdict first, and then the main tables."""
        if self.verdict.arms:
            print("Verdict", *map(printable, self.verdict.decisions), sep="\n")
            print(*(f"  - {printable(reason)}" for reason in self.verdict.reasons), sep="\n", end="\n\n")
        print(printable("; ".join(f"{name}: {fact}" for name, fact in self.facts.items())), end="\n\n")
        for table in self.tables:
            if not table.is_detail:
                table.show()

    def write(self, path: Path) -> None:
        """All text is escaped: its markup, and its control characters."""
        template = jinja2.Template(Path(__file__).with_suffix(".html").read_text("utf-8"), autoescape=True)
        write_text(path, printable(template.render(report=self)))


def rows_of(found: Report | None, report: str | os.PathLike[str] | None) -> list[dict[str, Any]]:
    """For the library: it tells the warnings, and writes the HTML where that is asked for."""
    for warning in found.warnings if found else ():
        notice(warning)
    if found and report is not None:
        found.write(local_path(report, "report"))
    return found.rows if found else []
