"""The plots of the reports. Labels are text, never mathematics, whatever signs they hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_COSTS = {"perplexity": "Perplexity (lower is more fluent)", "kl": "KL from the plain LM, in nats a token"}


def _figure(columns: int = 1) -> tuple[Any, Any]:
    from matplotlib.figure import Figure  # Half a second, which a run with no plot need not pay.

    # A narrow figure keeps its text legible on a phone.
    figure = Figure(figsize=(5.2 if columns == 1 else 10, 4.2), layout="constrained")
    axes = figure.subplots(1, columns)
    for one in np.atleast_1d(axes):
        one.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _legend(axes: Any) -> None:
    """Below the axes, where it hides no point."""
    for text in axes.figure.legend(loc="outside lower left", frameon=False).get_texts():
        text.set_parse_math(False)


def lines(curves: dict[str, tuple[Sequence[float], Sequence[float]]], x: str, y: str, log_x: bool = False) -> Any:
    figure, axes = _figure()
    for name, (xs, ys) in curves.items():
        axes.plot(xs, ys, ".-", label=name)
    axes.set(xlabel=x, ylabel=y, xscale="log" if log_x else "linear")
    _legend(axes)
    return figure


def histograms(groups: dict[str, tuple[Any, Any]], x: str) -> Any:
    """Each group is its values and their weights."""
    figure, axes = _figure()
    edges = np.histogram_bin_edges(np.concatenate([values for values, _ in groups.values()]), 16)
    for name, (values, weights) in groups.items():
        axes.hist(values, edges, weights=weights, density=True, histtype="step", linewidth=1.6, label=name)
    axes.set(xlabel=x, ylabel="Density")
    _legend(axes)
    return figure


def trade_off(rows: list[dict[str, Any]], plain: str, y: str = "on_target", x: str = "perplexity") -> Any:
    """A method with several strengths is a curve that starts at the `plain` one. `trade_off_note` is its caption."""
    figure, axes = _figure()
    origin = [row for row in rows if row["method"] == plain]
    for method in dict.fromkeys(row["method"] for row in rows):
        points = sorted((row for row in rows if row["method"] == method), key=lambda row: row["strength"] or 0)
        line = origin + points if len(points) > 1 else points
        (drawn,) = axes.plot([row[x] for row in line], [row[y] for row in line], "o-", label=method)
        drawn.set_zorder(3 if method == plain else 2)
        for row in points:
            axes.vlines(row[x], *row[f"{y}_interval"], color=drawn.get_color(), alpha=0.35)
            if row["strength"]:
                axes.annotate(f"{row['strength']:g}", (row[x], row[y]), xytext=(5, -11), textcoords="offset points")
    axes.set(xlabel=_COSTS[x], ylabel=y.replace("_", " ").capitalize(), ylim=(-0.08, 1.03))
    _legend(axes)
    return figure


def trade_off_note(rows: list[dict[str, Any]]) -> str:
    note = "Upright lines are 95% intervals."
    if any(row["strength"] for row in rows):
        note += " A number is a point's strength."
    return note


def over_turns(curves: dict[str, list[dict[str, Any]]], y: str) -> Any:
    """For each arm, the rows of its turns: a `turn`, and the share `y` with its interval where that is known."""
    figure, axes = _figure()
    for label, rows in curves.items():
        known = [row for row in rows if y in row]
        turns = [row["turn"] for row in known]
        (drawn,) = axes.plot(turns, [row[y] for row in known], "o-", label=label)
        lows, highs = np.reshape([row[f"{y}_interval"] for row in known], (-1, 2)).T
        axes.fill_between(turns, lows, highs, color=drawn.get_color(), alpha=0.12, linewidth=0)
    axes.set(xlabel="The user's turn", ylabel=y.replace("_", " "), ylim=(-0.03, 1.03))
    axes.xaxis.get_major_locator().set_params(integer=True)
    _legend(axes)
    return figure


def over_layers(rows: list[dict[str, Any]]) -> Any:
    """A vector's search: each direction's effect, at the layers that were tried."""
    curves: dict[str, Any] = {row["direction"]: ([], []) for row in rows}
    for row in rows:
        for values, name in zip(curves[row["direction"]], ("layer", "effect"), strict=True):
            values.append(row[name])
    return lines(curves, "Layer", "Effect, at equal KL from the plain LM")


def trajectories(paths: list[Tensor]) -> Any:
    """Documents' latents on two axes: the one along which documents advance, and the widest of the rest."""
    figure, (plane, progress) = _figure(2)
    centred = [path - torch.cat(paths).mean(0) for path in paths]
    along = torch.nn.functional.normalize(sum(path[-1] - path[0] for path in centred) + torch.zeros(()), dim=0)
    rest = torch.cat(centred) - (torch.cat(centred) @ along)[:, None] * along
    across = torch.linalg.svd(rest, full_matrices=False).Vh[0]
    for path in centred:
        xs, ys = (path @ along).tolist(), (path @ across).tolist()
        (line,) = plane.plot(xs, ys, ".-", linewidth=0.7)
        plane.plot(xs[0], ys[0], "o", xs[-1], ys[-1], "s", color=line.get_color(), markersize=8)
        progress.plot(np.linspace(0, 1, len(xs)), xs, ".-", linewidth=0.7)
    plane.set(xlabel="From start (●) to end (■)", ylabel="The widest other direction")
    progress.set(xlabel="t / T", ylabel="From start to end")
    return figure
