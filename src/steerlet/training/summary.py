"""What a finished run prints."""

import shlex
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from steerlet.callbacks.run_folder import RunFolder
from steerlet.console import printable
from steerlet.exports.export import read_manifest

# Only the end of a longer prefix is shown.
_PREFIX_CHARACTERS = 160
# Metrics of fewer held-out rows come with a warning.
_FEW_ROWS = 10


def covering(coverage: dict[str, Any], opening: str) -> str:
    """A sentence that begins with `opening`, and says how much of the corpus is trained on, and why no more."""
    used = coverage["documents"]
    total = coverage["of"]
    limits = coverage["limited_by"]
    rows = f"the source's {total:,} training rows" if total else "the source's training rows"
    if not limits:
        return f"{opening} all of {rows}, but for those that are held out or skipped."
    amount = "some" if used is None else f"about {used:,}"
    share = ""
    if used is not None and total:
        share = f" ({min(used / total, 1):.1%})"
    reasons = " and ".join(limits)
    return f"{opening} {amount} of {rows}{share}, because of {reasons}. --config full trains on all of them."


def _sample_table(sample: dict[str, str]) -> Table:
    table = Table(show_header=False, box=box.SIMPLE)
    for name, text in sample.items():
        if name == "prefix" and len(text) > _PREFIX_CHARACTERS:
            text = f"…{text[-_PREFIX_CHARACTERS:]}"
        table.add_row(Text(name, "bold"), Text(printable(text).replace("\n", "↵")))
    return table


def _metrics_table(results: dict[str, Any], splits: Sequence[str]) -> Table:
    """A row for each metric of the last split, and a column for each split."""
    table = Table(f"step {results['best_step']}", *splits, box=box.SIMPLE)
    for name in results[splits[-1]]:
        number_format = ".0f" if name == "rows" else ".3f"
        cells = []
        for split in splits:
            metrics = results[split]
            cells.append(format(metrics[name], number_format) if name in metrics else "")
        table.add_row(name, *cells)
    return table


def _confusion_table(confusion: list[dict[str, Any]]) -> Table:
    columns = [Column(Text(printable(name))) for name in confusion[0]]
    table = Table(*columns, title="Test", box=box.SIMPLE)
    for counts in confusion:
        cells = [Text(printable(str(cell))) for cell in counts.values()]
        table.add_row(*cells)
    return table


def _command_to_try(folder: RunFolder, usage: str) -> str:
    """The command that uses the run's guide. Of a guide with labels, it names the last."""
    manifest = read_manifest(folder.export)
    labels = manifest[manifest["kind"]].get("labels", [])
    guide = f"{folder.path}:{labels[-1]}" if labels else str(folder.path)
    command = f"steerlet {usage.format(shlex.quote(guide))}"
    if "class_path" in manifest:
        command += " --trust_remote_code"
    return command


def show(folder: RunFolder, usage: str, results: dict[str, Any], samples: list[dict[str, str]]) -> None:
    """Print a run's samples, its metrics, any verdict, and the command that uses its guide."""
    console = Console(highlight=False)
    for sample in samples:
        console.print(_sample_table(sample))
    splits = [split for split in ("validation", "test") if split in results]
    if splits:
        console.print(_metrics_table(results, splits))
        if results[splits[-1]]["rows"] < _FEW_ROWS:
            print("With so few rows, these figures are mostly noise.")
    coverage = results.get("coverage")
    if coverage and coverage["limited_by"]:
        print(covering(coverage, "It trained on"))
    if results.get("confusion"):
        console.print(_confusion_table(results["confusion"]))
    if "verdict" in results:
        decision, *reasons = results["verdict"]
        print("Verdict")
        print(printable(decision))
        for reason in reasons:
            print(f"  - {printable(reason)}")
        print(printable(f"The report is in {folder.path / 'report.html'}."))
    print(printable(f"Try it: {_command_to_try(folder, usage)}"))
