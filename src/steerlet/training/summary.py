"""What a finished run prints."""

import shlex
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from steerlet.callbacks.run_folder import RunFolder
from steerlet.console import printable
from steerlet.exports.export import read_manifest

_PREFIX_CHARACTERS = 160
_FEW_ROWS = 10


def covering(coverage: dict[str, Any], opening: str) -> str:
    used, total, limits = coverage["documents"], coverage["of"], coverage["limited_by"]
    rows = f"the source's {f'{total:,} ' if total else ''}training rows"
    if not limits:
        return f"{opening} all of {rows}, but for those that are held out or skipped."
    told = "some" if used is None else f"about {used:,}"
    share = f" ({min(used / total, 1):.1%})" if used is not None and total else ""
    return f"{opening} {told} of {rows}{share}, because of {' and '.join(limits)}. --config full trains on all of them."


def show(folder: RunFolder, usage: str, results: dict[str, Any], samples: list[dict[str, str]]) -> None:
    console = Console(highlight=False)
    for row in samples:
        table = Table(show_header=False, box=box.SIMPLE)
        for name, text in row.items():
            cut = f"…{text[-_PREFIX_CHARACTERS:]}" if name == "prefix" and len(text) > _PREFIX_CHARACTERS else text
            table.add_row(Text(name, "bold"), Text(printable(cut).replace("\n", "↵")))
        console.print(table)
    if splits := [split for split in ("validation", "test") if split in results]:
        table = Table(f"step {results['best_step']}", *splits, box=box.SIMPLE)
        for name in results[splits[-1]]:
            form = ".0f" if name == "rows" else ".3f"
            table.add_row(name, *(f"{results[x][name]:{form}}" if name in results[x] else "" for x in splits))
        console.print(table)
        if results[splits[-1]]["rows"] < _FEW_ROWS:
            print("With so few rows, these figures are mostly noise.")
    if (coverage := results.get("coverage")) and coverage["limited_by"]:
        print(covering(coverage, "It trained on"))
    if confusion := results.get("confusion"):
        table = Table(*(Column(Text(printable(name))) for name in confusion[0]), title="Test", box=box.SIMPLE)
        for counts in confusion:
            table.add_row(*(Text(printable(str(cell))) for cell in counts.values()))
        console.print(table)
    if "verdict" in results:
        decision, *reasons = map(printable, results["verdict"])
        print("Verdict", decision, *(f"  - {reason}" for reason in reasons), sep="\n")
        print(printable(f"The report is in {folder.path / 'report.html'}."))
    manifest = read_manifest(folder.export)
    labels = manifest[manifest["kind"]].get("labels", [])
    guide = ":".join([str(folder.path), *labels[-1:]])
    trust = " --trust_remote_code" if "class_path" in manifest else ""
    print(printable(f"Try it: steerlet {usage.format(shlex.quote(guide))}{trust}"))
