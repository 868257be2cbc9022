"""report.html: one file that needs nothing else. Generated text is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from steerlet.evaluation.measures import MEASURES, Judged, shown
from steerlet.storage import write_text

_PROMPTS_SHOWN = 3
_MARKERS = {"BR": "s", "BCR": "D", "fine-tuned": "^"}


def _plot(rows: list[dict[str, Any]]) -> str:
    """Control against fluency as strength grows, as a data URL."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for method in dict.fromkeys(row["method"] for row in rows if row["method"] != "B"):
        is_curve = method not in _MARKERS
        points = [row for row in rows if row["method"] == method or (is_curve and row["method"] == "B")]
        points.sort(key=lambda row: row["strength"] or 0)
        xs, ys = [row["perplexity"] for row in points], [100 * row["on_target"] for row in points]
        (line,) = axes.plot(xs, ys, "o-" if is_curve else _MARKERS[method], label=method)
        lows, highs = ([100 * row["on_target_interval"][side] for row in points] for side in (0, 1))
        axes.vlines(xs, lows, highs, color=line.get_color(), alpha=0.35)
        for row, x, y in zip(points, xs, ys, strict=True) if is_curve else ():
            axes.annotate(
                f"{row['strength']:g}" if row["strength"] else "B", (x, y), xytext=(5, -11), textcoords="offset points"
            )
    axes.set(xlabel="Perplexity (lower is more fluent)", ylabel="On target, %", ylim=(0, 102))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def write_report(
    path: Path, facts: dict[str, str], rows: list[dict[str, Any]], examples: dict[str, list[Judged]]
) -> None:
    """The examples are each method's first sample for the first prompts: none is picked."""
    first: dict[str, dict[str, dict[str, Judged]]] = {}
    for method, samples in examples.items():
        for sample in samples:
            prompts = first.setdefault(sample.target, {})
            if sample.prompt in prompts or len(prompts) < _PROMPTS_SHOWN:
                prompts.setdefault(sample.prompt, {}).setdefault(method, sample)
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text("utf-8"), autoescape=True)
    plot = _plot([row for row in rows if row["target"] is None])
    write_text(path, template.render(facts=facts, rows=rows, plot=plot, examples=first, measures=MEASURES, shown=shown))
