"""Charts of a model and its results. Each function returns a matplotlib `Figure`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from bpfast.errors import InputError
from bpfast.plots.common import (
    MAX_TICKS,
    create_axes,
    format_label,
    get_root_figure,
    set_x_tick_labels,
)

if TYPE_CHECKING:
    from bpfast.inspection.partial_dependence import PartialDependence
    from bpfast.model.model import Model
    from bpfast.model_selection.scoring import CrossValidationScore

MAX_BARS, MAX_LINES, MAX_PANELS = 25, 10, 12


def plot_cost_curve(model: Model) -> Figure:
    if model.run is None or len(model.history) == 0:
        raise InputError("this model has no training history: only `train` records one")
    unit = model.run.unit
    if len(model.members) > 1:
        detail = f"the first of {len(model.members)} networks"
    else:
        detail = f"λ = {model.lam:g}"
    axes = create_axes(f"Cost by {unit}: {model.run.optimizer}, {detail}", unit, "cost")
    steps = np.arange(1, len(model.history) + 1)
    axes.plot(steps, model.history, ".-" if len(steps) < 20 else "-", label="training cost")
    if len(validation_losses := model.validation_history):
        axes.plot(steps[: len(validation_losses)], validation_losses, label="validation loss")
        axes.legend()
    if 0 < 30 * model.history.min() < model.history.max():
        axes.set_yscale("log")
    else:
        axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    return get_root_figure(axes)


def plot_confusion_matrix(y_true: np.ndarray, predicted: np.ndarray) -> Figure:
    labels, codes = np.unique(np.concatenate([y_true, predicted]), return_inverse=True)
    count = len(labels)
    counts = np.bincount(codes[: len(y_true)] * count + codes[len(y_true) :], minlength=count**2)
    counts = counts.reshape(count, count)
    side = min(max(4.5, 0.45 * count + 1.5), 12)
    title = f"Confusion matrix: {np.trace(counts) / counts.sum():.2%} correct"
    axes = create_axes(title, "predicted", "true label", (side, side))
    log_counts = np.log1p(counts)  # On a linear scale the diagonal would hide the errors.
    axes.imshow(log_counts, cmap="Blues", vmin=0)
    if count <= MAX_TICKS:
        names = [format_label(label) for label in labels]
        axes.set_xticks(range(count), names, rotation=90 if max(map(len, names)) > 3 else 0)
        axes.set_yticks(range(count), names)
        for row, column in np.argwhere(counts):
            colour = "white" if log_counts[row, column] > 0.6 * log_counts.max() else "black"
            axes.text(
                column, row, counts[row, column], ha="center", va="center", color=colour, size=9
            )
    return get_root_figure(axes)


def _create_sections(counts: Sequence[int]) -> list[SubFigure]:
    """Return the subfigures of a new figure, sized for `counts[i]` panels each."""
    counts = [min(count, MAX_PANELS) for count in counts]
    section_columns = min(len(counts), 3) if max(counts) == 1 else 1
    panel_columns, side = min(max(counts), 3), 5.0 if sum(counts) == 1 else 3.8
    section_rows = math.ceil(len(counts) / section_columns)
    height = side * section_rows * math.ceil(max(counts) / panel_columns)
    figure = Figure((1.15 * side * panel_columns * section_columns, height), layout="constrained")
    return list(figure.subfigures(section_rows, section_columns, squeeze=False).flat)[: len(counts)]


def _add_panels(
    section: SubFigure, title: str, count: int, x_label: str, y_label: str
) -> list[Axes]:
    """Add `count` axes to `section`, for outputs that have different units."""
    count = min(count, MAX_PANELS)
    columns = min(count, 3)
    section.suptitle(title)
    rows = math.ceil(count / columns)
    return [
        section.add_subplot(rows, columns, n + 1, xlabel=x_label, ylabel=y_label)
        for n in range(count)
    ]


def plot_predicted_values(
    y_true: np.ndarray, predicted: np.ndarray, names: Sequence[str]
) -> Figure:
    panels = _add_panels(
        _create_sections([len(names)])[0],
        "Predicted against true values",
        len(names),
        "true value",
        "predicted",
    )
    step = max(1, len(y_true) // 20_000)
    columns = (part.reshape(len(part), -1)[::step].T for part in (y_true, predicted))
    for axes, name, true, y_pred in zip(panels, names, *columns, strict=False):
        axes.plot(true, y_pred, ".", alpha=0.5, markersize=4, label=f" {format_label(name)}")
        middle = (float(true.mean()),) * 2
        axes.axline(middle, slope=1, color="black", linewidth=0.8, label="exact prediction")
        axes.legend(loc="upper left")
    return get_root_figure(panels[0])


def plot_importances(importances: Mapping[str, float]) -> Figure:
    top = list(importances.items())[:MAX_BARS]
    title = "Permutation feature importance"
    if len(top) < len(importances):
        title += f": {len(top)} of {len(importances):,} columns"
    axes = create_axes(
        title, "increase in loss when the column is permuted", "", (7, 1.6 + 0.25 * len(top))
    )
    axes.barh(range(len(top)), [value for _, value in top])
    axes.set_yticks(range(len(top)), [format_label(name, 32) for name, _ in top])
    axes.set_ylim(len(top) - 0.4, -0.6)
    axes.grid(axis="x", alpha=0.3)
    return get_root_figure(axes)


def plot_partial_dependence(results: Sequence[PartialDependence], is_regression: bool) -> Figure:
    sections = _create_sections(
        [min(len(result.output_names), MAX_LINES) if is_regression else 1 for result in results]
    )
    panels = [
        _draw_partial_dependence(section, result, is_regression)
        for section, result in zip(sections, results, strict=True)
    ]
    return get_root_figure(panels[0])


def _draw_partial_dependence(
    section: SubFigure, dependence: PartialDependence, is_regression: bool
) -> Axes:
    """Draw one panel per regression output, or one for the probabilities that vary most."""
    column, is_categorical = (
        format_label(dependence.column, 40),
        isinstance(dependence.grid[0], str),
    )
    output_indices = np.sort(np.argsort(-np.ptp(dependence.means, axis=0))[:MAX_LINES])
    y_label = "predicted value" if is_regression else "probability"
    panels = _add_panels(
        section,
        f"Partial dependence on {column}",
        len(output_indices) if is_regression else 1,
        column,
        y_label,
    )
    positions = np.arange(len(dependence.grid)) if is_categorical else np.array(dependence.grid)
    for axes, output in zip(cycle(panels), output_indices):
        # The leading space keeps a name that starts with "_" in the legend.
        name = f" {format_label(dependence.output_names[output])}"
        axes.plot(
            positions,
            dependence.means[:, output],
            "o" if is_categorical else "-",
            label=f"{name}, mean",
        )
        low, high = dependence.quartiles[..., output]
        if len(output_indices) == len(panels) and (low < high).any():
            draw_band = partial(axes.vlines, linewidth=8) if is_categorical else axes.fill_between
            draw_band(positions, low, high, alpha=0.25, label="interquartile range")
        if is_categorical:
            set_x_tick_labels(axes, list(map(str, dependence.grid)))
            axes.set_xlim(-0.5, len(positions) - 0.5)
        axes.legend()
        axes.grid(alpha=0.3)
    return panels[0]


def plot_tuning_results(
    table: Sequence[CrossValidationScore], best: CrossValidationScore, score_name: str
) -> Figure:
    figure = Figure((10, 4.2), layout="constrained")
    scores, losses = figure.subplots(1, 2, sharex=True)
    scores.set(title="Held-out (solid) and training (dashed) score", xlabel="λ", ylabel=score_name)
    losses.set(title="Held-out loss (selection criterion)", xlabel="λ", ylabel="loss", yscale="log")
    for hidden in dict.fromkeys(candidate.hidden for candidate in table):
        rows = [candidate for candidate in table if candidate.hidden == hidden]
        lambdas, name = [row.lam for row in rows], ",".join(map(str, hidden)) or "none"
        score_stds = [row.spread for row in rows]
        line, *_ = scores.errorbar(
            lambdas, [row.score for row in rows], score_stds, fmt="o-", capsize=3
        )
        scores.plot(lambdas, [row.training_score for row in rows], "--", color=line.get_color())
        losses.plot(lambdas, [row.loss for row in rows], "o-", label=f"hidden {name}")
    for axes, best_value in (scores, best.score), (losses, best.loss):
        axes.plot(best.lam, best_value, "k*", markersize=14, label="best")
        axes.grid(alpha=0.3)
    positive = [candidate.lam for candidate in table if candidate.lam > 0]
    if len(positive) == len(table):
        losses.set_xscale("log")
    else:
        losses.set_xscale("symlog", linthresh=min(positive, default=1))
    losses.legend()
    return figure
