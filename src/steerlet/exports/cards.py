"""Model cards for exports."""

import re
from collections.abc import Sequence
from typing import Any

from steerlet.console import printable
from steerlet.locations import without_path


def quoted(text: object) -> str:
    """A user's text as code in a table's cell, where Markdown, HTML and a terminal all leave it as it is."""
    plain = printable(str(text))
    plain = plain.replace("\n", "\\n").replace("\t", "\\t").replace("|", "\\|")
    if "`" not in plain:
        return f"`{plain}`"
    longest_run = max(len(run) for run in re.findall("`+", plain))
    fence = "`" * (longest_run + 1)  # Markdown ends code only at a run of backticks as long as the one that opened it.
    return f"{fence} {plain} {fence}"


def _metrics_table(results: dict[str, Any]) -> str:
    """A Markdown table with a row for each metric, and a column for each held-out split."""
    splits = [split for split in ("validation", "test") if results.get(split)]
    if not splits:
        return "No held-out metrics were computed."
    header = f"| | {' | '.join(splits)} |"
    rule = "|---" * (len(splits) + 1) + "|"
    rows = [header, rule]
    for name in results[splits[-1]]:
        cells = []
        for split in splits:
            metrics = results[split]
            cells.append(f"{metrics[name]:.4g}" if name in metrics else "")
        rows.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(rows)


def verdict_section(lines: Sequence[str], about: str = "") -> str:
    """A card's section for the lines of a verdict. They hold a user's names, so Markdown's marks are escaped."""
    items = []
    for line in lines:
        one_line = " ".join(printable(line).split())
        items.append("- " + re.sub(r"([\\`*_\[\]<>#|&~$])", r"\\\1", one_line))
    paragraphs = ["## Verdict", about, "\n".join(items)]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n\n"


def card(manifest: dict[str, Any], title: str, about: str, facts: dict[str, Any], uses: list[str]) -> str:
    """An export's README.md. `facts` are rows of its first table, and `uses` are commands, less the word steerlet."""
    kind = manifest["kind"]
    training = manifest["training"]
    facts = {
        "LM": quoted(without_path(manifest[kind]["lm"])),
        "Data": quoted(without_path(training.get("data"))),
        **facts,
    }
    if "best_step" in training:
        facts["Weights from step"] = training["best_step"]
    table = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    verdict = verdict_section(training["verdict"]) if training.get("verdict") else ""
    commands = "\n".join(f"steerlet {use}" for use in uses)
    library = "transformers" if kind == "language_model" else "steerlet"
    return f"""---
library_name: {library}
tags: [steerlet, {kind.replace("_", "-")}]
---

# {title}

{about}

| | |
|---|---|
{table}

{verdict}## Metrics

{_metrics_table(training)}

## Use

```sh
{commands}
```
"""


SCORE_COMMAND = "score THIS_FOLDER texts.jsonl"


def generating(flag: str) -> str:
    """The `generate` command for a card, where `flag` names the export."""
    return f'generate {flag} --prompt "Some text"'
