"""Helpers that all plots share: axes, labels and file output."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.text import Text

from bpfast.errors import InputError
from bpfast.system.atomic import FilePath
from bpfast.text import escape_control_characters

MAX_TICKS = 40
DPI = 120


def get_image_format(path: FilePath) -> str:
    """Return the image format that the suffix of `path` selects."""
    suffix = Path(path).suffix.lower().lstrip(".")
    if suffix not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"cannot write a plot to {path}: end its name with .png, .svg or .pdf")
    return suffix


def write_figure(figure: Figure, file: BinaryIO, image_format: str) -> None:
    _add_fallback_fonts(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=image_format, dpi=DPI)


def _add_fallback_fonts(figure: Figure) -> None:
    """matplotlib's default font lacks many scripts, such as CJK, and it searches no others."""
    for text in figure.findobj(Text):
        characters = [character for character in text.get_text() if not character.isascii()]
        if families := set(map(_find_font_family, characters)) - {None}:
            text.set_fontfamily([*text.get_fontfamily(), *sorted(map(str, families))])


@functools.cache
def _find_font_family(character: str) -> str | None:
    """Return an installed family that has `character`, or None if there is none."""
    for font in font_manager.fontManager.ttflist:
        is_regular = font.style == "normal" and not font.name.startswith("Last Resort")
        with suppress(OSError, RuntimeError):  # matplotlib's list of fonts may be out of date.
            if is_regular and font_manager.get_font(font.fname).get_char_index(ord(character)):
                return font.name
    return None


def format_label(value: object, max_length: int = 24) -> str:
    """Truncate `value` and escape "$", which matplotlib would read as a math delimiter."""
    text = escape_control_characters(value)
    return (text if len(text) <= max_length else text[: max_length - 1] + "…").replace("$", r"\$")


def create_axes(
    title: str, x_label: str, y_label: str, size: tuple[float, float] = (6.4, 4.2)
) -> Axes:
    axes = Figure(size, layout="constrained").subplots()
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    return axes


def get_root_figure(axes: Axes) -> Figure:
    figure = axes.figure.figure  # `axes.figure` may be a subfigure.
    assert isinstance(figure, Figure)
    return figure


def set_x_tick_labels(axes: Axes, names: Sequence[str]) -> None:
    """Label the x axis with `names`, or with evenly spaced ones if there are too many."""
    step = math.ceil(len(names) / MAX_TICKS / 2)
    labels = [format_label(name) for name in names[::step]]
    axes.set_xticks(
        range(0, len(names), step), labels, size=8, rotation=60, ha="right", rotation_mode="anchor"
    )
