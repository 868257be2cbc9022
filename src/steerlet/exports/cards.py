"""Model cards for exports."""

import re
from collections.abc import Sequence
from typing import Any

from steerlet.console import printable
from steerlet.locations import without_path


def quoted(text: object) -> str:
    """A user's text as code in a table's cell, where Markdown, HTML and a terminal all leave it as it is."""
    plain = printable(str(text)).replace("\n", "\\n").replace("\t", "\\t").replace("|", "\\|")
    fence = "`" * (max(map(len, re.findall("`+", plain)), default=0) + 1)
    return f"{fence} {plain} {fence}" if "`" in plain else f"`{plain}`"


def _metrics_table(results: dict[str, Any]) -> str:
    splits = [split for split in ("validation", "test") if results.get(split)]
    if not splits:
        return "No held-out metrics were computed."
    rows = [f"| | {' | '.join(splits)} |", "|---" * (len(splits) + 1) + "|"]
    for name in results[splits[-1]]:
        cells = (f"{results[split][name]:.4g}" if name in results[split] else "" for split in splits)
        rows.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(rows)


def verdict_section(lines: Sequence[str], about: str = "") -> str:
    """A card's section for the lines of a verdict. They hold a user's names, so Markdown's marks are escaped."""
    items = []
    for line in lines:
        one_line = " ".join(printable(line).split())
        items.append("- " + re.sub(r"([\\`*_\[\]<>#|&~$])", r"\\\1", one_line))
    return "\n\n".join(filter(None, ["## Verdict", about, "\n".join(items)])) + "\n\n"


def card(manifest: dict[str, Any], title: str, about: str, facts: dict[str, Any], uses: list[str]) -> str:
    kind, training = manifest["kind"], manifest["training"]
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
    return f"""---
library_name: {"transformers" if kind == "language_model" else "steerlet"}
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
    return f'generate {flag} --prompt "Some text"'
