"""The plots of the reports. Labels are text, never mathematics, whatever signs they hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# The label of each measure that an effect is plotted against
_COSTS = {"perplexity": "Perplexity (lower is more fluent)", "kl": "KL from the plain LM, in nats a token"}


def _figure(columns: int = 1) -> tuple[Any, Any]:
    """A new figure, and its axes: one, or an array of them."""
    from matplotlib.figure import Figure  # Half a second, which a run with no plot need not pay.

    # A narrow figure keeps its text legible on a phone.
    inches_wide = 5.2 if columns == 1 else 10
    figure = Figure(figsize=(inches_wide, 4.2), layout="constrained")
    axes = figure.subplots(1, columns)
    for panel in np.atleast_1d(axes):
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _legend(axes: Any) -> None:
    """Add a legend below the axes, where it hides no point."""
    for text in axes.figure.legend(loc="outside lower left", frameon=False).get_texts():
        text.set_parse_math(False)


def lines(curves: dict[str, tuple[Sequence[float], Sequence[float]]], x: str, y: str, log_x: bool = False) -> Any:
    """A figure of named curves, each given as its xs and its ys. `x` and `y` label the axes."""
    figure, axes = _figure()
    for name, (xs, ys) in curves.items():
        axes.plot(xs, ys, ".-", label=name)
    axes.set(xlabel=x, ylabel=y, xscale="log" if log_x else "linear")
    _legend(axes)
    return figure


def histograms(groups: dict[str, tuple[Any, Any]], x: str) -> Any:
    """A figure of named histograms on the same bins, each given as its values and their weights."""
    figure, axes = _figure()
    all_values = np.concatenate([values for values, _ in groups.values()])
    edges = np.histogram_bin_edges(all_values, bins=16)
    for name, (values, weights) in groups.items():
        axes.hist(values, edges, weights=weights, density=True, histtype="step", linewidth=1.6, label=name)
    axes.set(xlabel=x, ylabel="Density")
    _legend(axes)
    return figure


def trade_off(rows: list[dict[str, Any]], plain: str, y: str = "on_target", x: str = "perplexity") -> Any:
    """A figure of the rows' effect `y` against their cost `x`. `trade_off_note` is its caption.

    A method with several strengths is a curve that starts at the row of the `plain` method.
    """
    figure, axes = _figure()
    origin = [row for row in rows if row["method"] == plain]
    for method in dict.fromkeys(row["method"] for row in rows):
        points = [row for row in rows if row["method"] == method]
        points.sort(key=lambda row: row["strength"] or 0)
        line = origin + points if len(points) > 1 else points
        (drawn,) = axes.plot([row[x] for row in line], [row[y] for row in line], "o-", label=method)
        if method == plain:
            drawn.set_zorder(3)  # Above the curves that start there, which lie at 2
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
    """A figure of the share `y` at each of the user's turns, with a curve for each arm.

    An arm has a row for each turn: its `turn`, and `y` with its interval where that is known.
    """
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
    """A figure of a vector's search: each direction's effect, at the layers that were tried."""
    curves: dict[str, Any] = {}
    for row in rows:
        layers, effects = curves.setdefault(row["direction"], ([], []))
        layers.append(row["layer"])
        effects.append(row["effect"])
    return lines(curves, "Layer", "Effect, at equal KL from the plain LM")


def trajectories(paths: list[Tensor]) -> Any:
    """A figure of documents' latents, each [sentences, width].

    Its two axes are the direction along which documents advance, and the widest of the rest.
    """
    figure, (plane, progress) = _figure(2)
    centre = torch.cat(paths).mean(0)
    centred = [path - centre for path in paths]
    advance = torch.stack([path[-1] - path[0] for path in centred]).sum(0)
    along = torch.nn.functional.normalize(advance, dim=0)  # [width]
    points = torch.cat(centred)  # [all sentences, width]
    rest = points - (points @ along)[:, None] * along
    across = torch.linalg.svd(rest, full_matrices=False).Vh[0]  # The first principal component of the rest
    for path in centred:
        xs = (path @ along).tolist()
        ys = (path @ across).tolist()
        (line,) = plane.plot(xs, ys, ".-", linewidth=0.7)
        plane.plot(xs[0], ys[0], "o", xs[-1], ys[-1], "s", color=line.get_color(), markersize=8)
        progress.plot(np.linspace(0, 1, len(xs)), xs, ".-", linewidth=0.7)
    plane.set(xlabel="From start (●) to end (■)", ylabel="The widest other direction")
    progress.set(xlabel="t / T", ylabel="From start to end")
    return figure
