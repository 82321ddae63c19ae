"""The `show` commands, which write plots."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bpfast.cli import options, output
from bpfast.cli.importance import load_importances
from bpfast.cli.loading import load_data, load_model, load_model_and_data
from bpfast.cli.saving import check_figure_path, save_figure
from bpfast.errors import InputError
from bpfast.system.atomic import find_unused_path

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.figure import Figure

    from bpfast.datasets.dataset import Dataset
    from bpfast.model.model import Model
    from bpfast.preprocessing.images import ImageSpec


def _create_out_option(name: str) -> options.Decorator:
    """Return a decorator that adds `--out`, and checks that it overwrites no input file."""
    help_text = f"A .png, .svg or .pdf file.  [default: {name}.png, or the next free name]"

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run_command(out: Path | None, **arguments: object) -> None:
            out = out or find_unused_path(Path(f"{name}.png"))
            check_figure_path(out, *(path for path in arguments.values() if isinstance(path, Path)))
            command(out=out, **arguments)

        return click.option("--out", type=options.FILE, help=help_text)(run_command)

    return decorate


def detect_image_spec(data: Dataset) -> ImageSpec | None:
    from bpfast.arrays.validation import create_sample_view
    from bpfast.preprocessing.images import infer_image_spec, sample_dense_rows

    return infer_image_spec(
        data.X.shape[1], data.picture, lambda: sample_dense_rows(create_sample_view(data.X))
    )


def plot_examples(
    data: Dataset, rows: np.ndarray, captions: Sequence[str], title: str, model: Model | None = None
) -> Figure:
    """Plot `rows` of `data` as an image grid if they are images, or else as a heat map."""
    from bpfast.arrays import moments
    from bpfast.arrays.validation import create_sample_view, require_finite
    from bpfast.plots import grids
    from bpfast.preprocessing.scalers import fit_standard_scaling

    samples = create_sample_view(data.X)
    selected = samples.select_rows(rows[: grids.MAX_IMAGES])
    require_finite(samples)
    image_spec = (model and model.picture) or detect_image_spec(data)
    if image_spec is not None:
        return grids.plot_images(selected.to_dense(), image_spec, title, captions)
    scaling = fit_standard_scaling(moments.compute_feature_moments(samples))
    return grids.plot_table_rows(selected.to_dense(), scaling, data.schema, captions, title)


def plot_random_examples(data: Dataset, seed: int) -> Figure:
    import numpy as np

    rows = np.random.default_rng(seed).permutation(data.X.shape[0])[:100]
    assert data.y is not None
    labels = list(map(output.format_short, data.y[rows].tolist()))
    return plot_examples(
        data, rows, labels, f"Examples from {Path(data.source).name}, with their labels"
    )


def get_source_indices(data: Dataset, rows: np.ndarray) -> list[int]:
    """Return the indices that `rows` have in their source file."""
    return (rows if data.positions is None else data.positions[rows]).tolist()


@click.group(epilog="Example: bpfast show mistakes model.npz --out mistakes.png")
def show() -> None:
    """Plot the data, or a model's weights, errors or feature importances."""


@show.command("data", epilog="Example: bpfast show data train.csv --out data.png")
@options.data
@_create_out_option("data")
@options.seed
@options.reading
def show_data(data_path: Path | None, out: Path, seed: int, **read_settings: object) -> None:
    """A random sample of the examples."""
    save_figure(plot_random_examples(load_data(data_path, read_settings), seed), out)


@show.command(epilog="Example: bpfast show hidden model.npz --out hidden.png")
@options.model
@_create_out_option("hidden")
def hidden(model_path: Path, out: Path) -> None:
    """The weights of each unit in the first hidden layer."""
    from bpfast.plots import grids

    save_figure(grids.plot_hidden_units(load_model(model_path)), out)


@show.command(epilog="Example: bpfast show curve model.npz --out curve.png")
@options.model
@_create_out_option("curve")
def curve(model_path: Path, out: Path) -> None:
    """The cost after each iteration."""
    from bpfast.plots import charts

    save_figure(charts.plot_cost_curve(load_model(model_path)), out)


def _format_value(value: np.ndarray) -> str:
    return output.format_short(value.tolist())


def _get_output_names(model: Model) -> list[str]:
    has_names = model.schema is not None and model.schema.has_header and model.schema.targets
    return [name if has_names else f"output {name}" for name in model.encoding.output_names]


def _get_targets_and_predictions(model: Model, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the targets and the predictions, with one-hot rows converted to class names."""
    import numpy as np

    from bpfast.arrays.labels import format_labels
    from bpfast.arrays.targets import TargetType
    from bpfast.model.predictions import build_prediction_table

    y_true, predicted = np.asarray(data.y), build_prediction_table(model, data.X).predictions
    if model.targets.target_type is TargetType.ONE_HOT:
        y_true = np.array(model.encoding.output_names)[y_true.argmax(axis=1)]
    if y_true.shape != predicted.shape:
        raise InputError(
            f"the predictions have shape {predicted.shape}, but the targets {y_true.shape}"
        )
    if (y_true.dtype.kind == "U") != (predicted.dtype.kind == "U"):
        return format_labels(y_true), format_labels(predicted)
    return y_true, predicted


@show.command(epilog="Example: bpfast show confusion model.npz test.csv --out confusion.png")
@options.model
@options.data
@_create_out_option("confusion")
@options.reading
def confusion(model_path: Path, data_path: Path | None, out: Path, **read_settings: object) -> None:
    """True labels against predicted ones; for regression, values."""
    from bpfast.plots import charts

    model, data = load_model_and_data(model_path, data_path, read_settings)
    y_true, predicted = _get_targets_and_predictions(model, data)
    if model.targets.task == "regress":
        save_figure(charts.plot_predicted_values(y_true, predicted, _get_output_names(model)), out)
    elif y_true.ndim == 2:
        raise InputError(
            "a confusion matrix needs one label for each example. Try `bpfast evaluate`"
        )
    else:
        save_figure(charts.plot_confusion_matrix(y_true, predicted), out)


@show.command(epilog="Example: bpfast show mistakes model.npz --out mistakes.png")
@options.model
@options.data
@_create_out_option("mistakes")
@options.reading
def mistakes(model_path: Path, data_path: Path | None, out: Path, **read_settings: object) -> None:
    """The examples that MODEL misclassifies; for regression, the largest residuals."""
    import numpy as np

    model, data = load_model_and_data(model_path, data_path, read_settings)
    y_true, predicted = (
        part.reshape(len(part), -1) for part in _get_targets_and_predictions(model, data)
    )
    if model.targets.task == "regress":
        scaled_residuals = abs(y_true - predicted) / np.where(
            y_true.std(axis=0) > 0, y_true.std(axis=0), 1
        )
        rows, title = np.argsort(-scaled_residuals.max(axis=1))[:30], "The largest errors"
    else:
        error_indices = np.flatnonzero((y_true != predicted).any(axis=1))
        count = min(len(error_indices), 60 if model.picture else 40)
        rows = error_indices[np.linspace(0, len(error_indices) - 1, count).astype(int)]
        title = f"{len(rows)} of the {len(error_indices):,} mistakes"

    pairs = zip(rows, get_source_indices(data, rows), strict=True)
    captions = [
        f"{_format_value(y_true[row])} → {_format_value(predicted[row])}\n#{number}"
        for row, number in pairs
    ]
    save_figure(plot_examples(data, rows, captions, f"{title}: true → predicted", model), out)


@show.command(epilog="Example: bpfast show importance model.npz test.csv --out importance.png")
@options.model
@options.data
@_create_out_option("importance")
@options.seed
@options.reading
def importance(
    model_path: Path, data_path: Path | None, out: Path, seed: int, **read_settings: object
) -> None:
    """The permutation importance of each column, as the `importance` command lists it."""
    import numpy as np

    from bpfast.plots import charts, grids

    model, importances = load_importances(model_path, data_path, seed, read_settings)
    if model.picture is None:
        save_figure(charts.plot_importances(importances), out)
    else:
        pixels = np.array([importances[name] for name in model.encoding.column_features])
        pixels *= model.picture.white / max(pixels.max(), 1e-30)
        save_figure(
            grids.plot_images([pixels], model.picture, "Permutation importance of each pixel"), out
        )


@show.command(epilog="Example: bpfast show effect model.npz test.csv --column age --out age.png")
@options.model
@options.data
@click.option(
    "--column",
    "columns",
    required=True,
    multiple=True,
    metavar="NAME",
    help="The column to vary. Repeatable.",
)
@_create_out_option("effect")
@options.reading
def effect(
    model_path: Path,
    data_path: Path | None,
    columns: tuple[str, ...],
    out: Path,
    **read_settings: object,
) -> None:
    """Partial dependence: the prediction against one column, averaged over DATA's rows.

    Without DATA, the other columns stay at their means.
    """
    from bpfast.inspection.partial_dependence import compute_partial_dependence
    from bpfast.plots import charts

    model = load_model(model_path, data_path, read_settings)
    X = None
    if data_path:
        X = load_data(
            data_path, read_settings, model.encoding, requires_targets=False, prefers_test_set=True
        ).X
    results = [compute_partial_dependence(model, column, X) for column in dict.fromkeys(columns)]
    save_figure(charts.plot_partial_dependence(results, model.targets.is_regression), out)
