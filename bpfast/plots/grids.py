"""Plots of examples and hidden units: image grids for images, heat maps for other data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from bpfast.arrays.samples import Scaling
from bpfast.plots.common import (
    MAX_TICKS,
    create_axes,
    format_label,
    get_root_figure,
    set_x_tick_labels,
)
from bpfast.preprocessing.images import ImageSpec
from bpfast.preprocessing.schema import Schema, map_columns_to_features

if TYPE_CHECKING:
    from bpfast.model.model import Model

MAX_IMAGES = 100
GRID_COLUMNS = 10


def plot_images(
    rows: ArrayLike, image_spec: ImageSpec, title: str, captions: Sequence[str] = ()
) -> Figure:
    """Plot `rows` as a grid of images. It uses one axes, because 100 would take seconds."""
    images = image_spec.to_images(np.asarray(rows, np.float64)[:MAX_IMAGES])
    low, high = min(image_spec.blank, 0), image_spec.white
    return _plot_grid(np.clip((images - low) / (high - low), 0, 1), title, captions, GRID_COLUMNS)


def plot_image_groups(
    groups: Sequence[tuple[np.ndarray, Sequence[str]]], image_spec: ImageSpec, title: str
) -> Figure:
    """Plot an image grid with one row for each (examples, captions) pair in `groups`."""
    rows, captions = np.full((len(groups), GRID_COLUMNS, image_spec.size), np.inf), []
    for grid_row, (samples, group_captions) in zip(rows, groups, strict=True):
        grid_row[: len(samples)] = samples[:GRID_COLUMNS]
        captions += [*group_captions, *[""] * GRID_COLUMNS][:GRID_COLUMNS]
    return plot_images(rows.reshape(-1, image_spec.size), image_spec, title, captions)


def _plot_grid(images: np.ndarray, title: str, captions: Sequence[str], columns: int) -> Figure:
    count, height, width, _ = images.shape
    columns = max(1, min(columns, count))
    caption_line_count = max((caption.count("\n") + 1 for caption in captions), default=0)
    padding = math.ceil(width / 12)
    cell_height, cell_width = (
        height + padding + math.ceil(0.2 * width * caption_line_count),
        width + padding,
    )
    canvas = np.ones(
        (max(1, math.ceil(count / columns)) * cell_height, columns * cell_width + padding, 3)
    )
    inches_per_pixel = (0.85 if captions else 0.6 if columns > 6 else 0.9) / cell_width
    size = (
        max(canvas.shape[1] * inches_per_pixel, 0.095 * len(title)),
        canvas.shape[0] * inches_per_pixel + 0.4,
    )
    figure = Figure(size)
    figure.suptitle(format_label(title, 100), y=1 - 0.1 / size[1], fontsize=11)
    axes = figure.add_axes((0, 0, 1, 1 - 0.4 / size[1]))
    axes.set_axis_off()
    for n, image in enumerate(images):
        top, left = n // columns * cell_height, n % columns * cell_width + padding
        canvas[top : top + height, left : left + width] = image
        if captions:
            caption = "\n".join(format_label(line, 14) for line in captions[n].split("\n"))
            axes.text(
                left + width / 2 - 0.5, top + height, caption, ha="center", va="top", fontsize=8
            )
    axes.imshow(canvas, interpolation="nearest")
    return figure


def plot_hidden_units(model: Model) -> Figure:
    """Plot the first layer's weights. The features of one column are combined by L2 norm."""
    weights, preprocessor = model.network.layers(model.theta)[0][:MAX_IMAGES, 1:], model.encoding
    title = "Hidden units" if len(model.network.sizes) > 2 else "Output units"
    if model.picture is not None:
        scaled = weights / np.maximum(abs(weights).max(axis=1, keepdims=True), 1e-30)
        side = math.ceil(math.sqrt(len(weights)))
        return _plot_grid(model.picture.to_images(0.5 + scaled / 2), title, (), side)
    column_indices = np.repeat(
        np.arange(len(preprocessor.column_features)),
        [span.stop - span.start for span in preprocessor.column_features.values()],
    )
    if preprocessor.feature_indices is not None:
        column_indices = column_indices[preprocessor.feature_indices]
    colorbar_label = "weight on the scaled input"
    if len(column_indices) > len(preprocessor.column_features):
        weights = np.sqrt([np.bincount(column_indices, unit**2) for unit in weights])
        colorbar_label = "L2 norm of the column's weights"
    axes, limit = create_axes(title, "column", "unit", (9, 6)), abs(weights).max()
    colormap, minimum = ("RdBu_r", -limit) if weights.min() < 0 else ("Reds", 0)
    image = axes.imshow(
        weights, colormap, vmin=minimum, vmax=limit, aspect="auto", interpolation="nearest"
    )
    axes.figure.colorbar(image, label=colorbar_label)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    set_x_tick_labels(axes, list(preprocessor.column_features))
    return get_root_figure(axes)


def plot_table_rows(
    rows: np.ndarray, scaling: Scaling, schema: Schema | None, captions: Sequence[str], title: str
) -> Figure:
    """Plot standardised rows as a heat map, with categorical values as text."""
    rows, captions = rows[:MAX_TICKS], captions[:MAX_TICKS]
    columns = map_columns_to_features(schema, rows.shape[1])
    axes = create_axes(format_label(title, 100), "column", "", (11, 3.5 + 0.17 * len(rows)))
    z_scores = scaling.transform(rows)[:, [span.start for span in columns.values()]]
    for column_index, column in enumerate(schema.inputs if schema else ()):
        if column.categories is not None:
            z_scores[:, column_index] = np.nan
            for row_index, row in enumerate(rows if len(columns) <= MAX_TICKS else ()):
                category = format_label(
                    column.decode(row[columns[column.name]]), 140 // len(columns)
                )
                axes.text(column_index, row_index, category, ha="center", va="center", size=6)
    if len(rows):
        image = axes.imshow(
            z_scores, "RdBu_r", vmin=-3, vmax=3, aspect="auto", interpolation="nearest"
        )
        axes.figure.colorbar(image, label="standard deviations from the mean")
    axes.set_yticks(
        range(len(rows)), [format_label(c.replace("\n", " "), 40) for c in captions], size=8
    )
    set_x_tick_labels(axes, list(columns))
    return get_root_figure(axes)
