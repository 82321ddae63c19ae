"""The `predict` command."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from bpfast.cli import options, output
from bpfast.cli.loading import load_model, open_data
from bpfast.cli.saving import check_figure_path, check_table_path, save_figure, save_table
from bpfast.diagnostics import Diagnostics
from bpfast.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from bpfast.datasets.dataset import Dataset
    from bpfast.model.model import Model
    from bpfast.model.predictions import PredictionTable

MAX_DRAWN_IMAGES = 100


class _Result(NamedTuple):
    """The results for one INPUT or partition. `table` is None for a blank image."""

    ids: dict[str, Sequence[str]]
    table: PredictionTable | None
    first_rows: Sequence[np.ndarray] = ()  # The features, for `--seen`.
    diagnostics: Diagnostics | None = None

    @classmethod
    def from_dataset(
        cls, data: Dataset, model: Model, drawn_count: int, level: float | None
    ) -> _Result:
        from bpfast.model.predictions import build_prediction_table

        rows = list(model.transform(data.X[:drawn_count]).to_dense()) if drawn_count else []
        row_names = (data.positions, "example") if data.rows is None else (data.rows, "row")
        return cls(
            {name: read_ids() for name, read_ids in data.ids.items()},
            build_prediction_table(model, data.X, level),
            rows,
            model.encoding.find_out_of_range_rows(data.X, *row_names),
        )


@click.command(epilog="Example: bpfast predict model.npz photo.jpg --seen seen.png")
@options.model
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=options.FILE)
@click.option(
    "--out",
    type=options.FILE,
    help="A .csv, .tsv or .parquet file.  [default: CSV on standard output]",
)
@click.option(
    "--interval",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="LEVEL",
    help="Add the columns low and high, a prediction interval with this coverage, such as 0.9.",
)
@click.option("--seen", type=options.FILE, help="Draw the images after preprocessing.")
@options.reading
@options.threads
@options.cluster
@options.as_json
def predict(
    model_path: Path,
    inputs: tuple[Path, ...],
    out: Path | None,
    interval: float | None,
    seen: Path | None,
    threads: int | None,
    cluster: str | None,
    as_json: bool,
    **read_settings: Any,
) -> None:
    """Predict each row or image: a value, or a label and each class's probability."""
    from bpfast.io.images.files import BlankImageError

    sources = model_path, read_settings["target_file"], *inputs
    check_table_path(out, *sources)
    check_figure_path(seen, *sources)
    model = aligned = load_model(model_path, inputs[0], read_settings)
    model.threads = threads
    if interval is not None:
        model.require_intervals(interval)
    if seen is not None and model.picture is None:
        raise InputError("--seen needs a model that was trained on images")
    results: list[_Result] = []
    drawn_count = 0 if seen is None else MAX_DRAWN_IMAGES
    for path in inputs:
        try:
            with open_data(
                path,
                read_settings,
                model.encoding,
                cluster,
                requires_targets=False,
                prefers_test_set=True,
            ) as (partitions, _):
                if model.encoding.classes_are_inferred:
                    aligned = model.align_class_labels(partitions)
                results += partitions.gather_results(
                    _Result.from_dataset, aligned, drawn_count, interval
                )
        except BlankImageError as error:
            if len(inputs) == 1:
                raise
            output.print_stderr(f"{error}.")
            results.append(_Result({"file": [str(path)]}, None))
    diagnostics = (result.diagnostics for result in results if result.diagnostics)
    notes = reduce(Diagnostics.merge, diagnostics, Diagnostics()).format_notes()
    for note in notes:
        output.print_stderr(note)
    if out is not None or not as_json:
        _save_results(aligned, results, interval is not None, out)
    if as_json:
        output.print_json(
            _serialize_results(aligned, results, interval is not None) | {"notes": notes}
        )
    if seen is not None:
        _draw_inputs(model, results, seen)
    if any(result.table is None for result in results):
        raise SystemExit(1)


def _draw_inputs(model: Model, results: list[_Result], path: Path) -> None:
    from bpfast.plots import grids

    pairs = [
        pair
        for result in results
        if result.table
        for pair in zip(result.first_rows, result.table.predictions, strict=False)
    ]
    if pairs and model.picture is not None:
        rows, labels = zip(*pairs[:MAX_DRAWN_IMAGES], strict=True)
        captions = [f"read as {label}" for label in labels]
        save_figure(grids.plot_images(rows, model.picture, "The network's inputs", captions), path)


def _save_results(
    model: Model, results: list[_Result], has_intervals: bool, out: Path | None
) -> None:
    from bpfast.model.predictions import list_column_names

    id_names = list(dict.fromkeys(name for result in results for name in result.ids))
    names = list_column_names(model, has_intervals)

    def iterate_rows(result: _Result) -> Iterator[Sequence]:
        rows = iter([[""] * len(names)]) if result.table is None else result.table.iterate_rows()
        for index, row in enumerate(rows):
            yield [
                *(result.ids[name][index] if name in result.ids else "" for name in id_names),
                *row,
            ]

    save_table(out, [*id_names, *names], chain.from_iterable(map(iterate_rows, results)))


def _serialize_results(model: Model, results: list[_Result], has_intervals: bool) -> dict:
    from bpfast.model.predictions import list_column_names, list_reported_classes

    def concatenate_field(name: str) -> list:
        lists = ([None] if r.table is None else getattr(r.table, name).tolist() for r in results)
        return list(chain.from_iterable(lists))

    if not model.targets.is_regression:
        field_names = {"labels": "predictions", "probabilities": "probabilities"}
    elif has_intervals:
        field_names = {"values": "predictions", "low": "low", "high": "high"}
    else:
        field_names = {"values": "predictions"}
    fields: dict = {key: concatenate_field(name) for key, name in field_names.items()}
    if classes := list_reported_classes(model):
        fields |= {
            "classes": classes,
            "class_probabilities": concatenate_field("class_probabilities"),
        }
    if model.targets.output_count == 1 or model.classes is not None:
        fields["target"] = list_column_names(model, has_intervals=False)[0]
    id_names = [name for name in results[0].ids if all(name in result.ids for result in results)]
    return fields | {
        "ids": {name: [cell for r in results for cell in r.ids[name]] for name in id_names}
    }
