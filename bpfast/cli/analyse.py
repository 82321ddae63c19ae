"""The `audit` and `explain` commands."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bpfast.cli import options, output
from bpfast.cli.loading import find_example_index, load_data, load_model_and_data
from bpfast.cli.saving import check_figure_path, check_table_path, save_figure, save_table
from bpfast.cli.show import detect_image_spec, get_source_indices, plot_examples
from bpfast.errors import InputError
from bpfast.system.atomic import find_unused_path

if TYPE_CHECKING:
    import numpy as np

    from bpfast.arrays.samples import Matrix
    from bpfast.datasets.dataset import Dataset
    from bpfast.model.model import Model

MAX_PLOTTED_SUSPECTS = 40
MAX_PRINTED_COLUMNS = 6  # The number of input columns that `explain` prints.


def _build_records(data: Dataset, rows: np.ndarray, **columns: np.ndarray) -> list[dict]:
    """Return a record for each of `rows`: its location in the file, its label and `columns`."""
    assert data.y is not None
    fields: dict = {"example": get_source_indices(data, rows)}
    if data.rows is not None:
        fields["row"] = data.rows[rows].tolist()
    for name, read_ids in data.ids.items():
        cells = read_ids()
        key = f"{name} (ID)" if name in (*fields, "label", *columns) else name
        fields[key] = [cells[row] for row in rows]
    fields |= {name: values[rows].tolist() for name, values in {"label": data.y, **columns}.items()}
    return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]


def _format_suggestion(record: dict) -> str:
    label = output.format_short(record["label"])
    suggested = output.format_short(record["suggested"])
    return f"{label}?" if label == suggested else f"{label} → {suggested}"


def _print_records(records: list[dict]) -> None:
    if records:
        output.print_table(
            list(records[0]),
            ([output.format_short(value) for value in record.values()] for record in records),
        )


@click.command(epilog="Example: bpfast audit train.csv --out suspects.csv")
@options.data
@click.option(
    "--out",
    type=options.FILE,
    help="The CSV of all examples, ranked.  [default: audit.csv, or the next free name]",
)
@click.option(
    "--plot",
    type=options.FILE,
    help="The plot of the top suspects.  [default: for images, beside the CSV]",
)
@click.option(
    "--top", type=click.IntRange(1), default=20, show_default=True, help="The number to print."
)
@options.task
@options.seed
@options.threads
@options.reading
@options.as_json
def audit(
    data_path: Path | None,
    out: Path | None,
    plot: Path | None,
    top: int,
    task: str,
    seed: int,
    threads: int | None,
    as_json: bool,
    **read_settings: Any,
) -> None:
    """Rank the examples of DATA that are most likely mislabelled."""
    from bpfast.inspection.audit import audit as run_audit

    # Users annotate these files, so never overwrite one.
    out = out or find_unused_path(Path("audit.csv"))
    check_table_path(out, data_path, read_settings["target_file"])
    check_figure_path(plot, data_path, read_settings["target_file"])
    data = load_data(data_path, read_settings)
    report = run_audit(data, task=task, seed=seed, threads=threads)
    ranking = report.ranking
    records = _build_records(data, ranking, suggested=report.suggested, score=report.scores)
    cells = (
        [str(cell) if isinstance(cell, list) else cell for cell in record.values()]
        for record in records
    )
    save_table(out, list(records[0]), cells)
    if plot is not None or detect_image_spec(data) is not None:
        count = min(MAX_PLOTTED_SUSPECTS, max(report.estimated_wrong, 10))
        captions = [
            f"{_format_suggestion(record)}\n#{record['example']}" for record in records[:count]
        ]
        title = "The most suspect labels: given → suggested"
        save_figure(
            plot_examples(data, ranking[:count], captions, title),
            plot or find_unused_path(out.with_suffix(".png")),
        )
    if as_json:
        suspects = records[: max(top, report.estimated_wrong)]
        output.print_json(
            {
                "examples": len(ranking),
                "estimated_wrong": report.estimated_wrong,
                "suspects": suspects,
                "csv": out,
            }
        )
        return
    output.print_stdout(
        f"About {report.estimated_wrong:,} of the {len(ranking):,} labels look wrong. "
        "The most suspect:\n"
    )
    _print_records(records[:top])


@click.command(epilog="Example: bpfast explain model.npz photo.jpg --out why.png")
@options.model
@click.argument("input_path", metavar="INPUT", type=options.FILE)
@click.option(
    "--example", type=int, metavar="I", help="The row of INPUT, counted from 0, if it has several."
)
@click.option(
    "--train",
    "train_path",
    metavar="DATA",
    type=options.FILE,
    help="The training data of MODEL.  [default: the bundled digits]",
)
@click.option(
    "--top",
    type=click.IntRange(1),
    default=10,
    show_default=True,
    help="The number of supporting examples to list, and of opposing ones.",
)
@click.option("--out", type=options.FILE, help="The plot.  [default: explain.png, for images]")
@options.reading
@options.as_json
def explain(
    model_path: Path,
    input_path: Path,
    example: int | None,
    train_path: Path | None,
    top: int,
    out: Path | None,
    as_json: bool,
    **read_settings: Any,
) -> None:
    """List and plot the training examples with the most influence on a prediction."""
    from bpfast.inspection.influence import explain as run_explain
    from bpfast.plots import grids

    check_figure_path(out, model_path, input_path, train_path, read_settings["target_file"])
    model, data = load_model_and_data(
        model_path, train_path, read_settings if train_path else {}, prefers_test_set=False
    )
    query = load_data(
        input_path,
        {"decimal": read_settings["decimal"]},
        model.encoding,
        requires_targets=False,
        prefers_test_set=True,
    )
    if example is None and query.X.shape[0] > 1:
        raise InputError(
            f"{query.source} has {query.X.shape[0]:,} examples. Choose one with --example"
        )
    index = find_example_index(query, example or 0)
    x = query.X[index : index + 1]
    result = run_explain(model, x, *data, count=top)
    rows = {"supporters": result.supporters, "opponents": result.opponents}
    records = {role: _build_records(data, rows[role], influence=result.influences) for role in rows}

    query_inputs: dict[str, object] = {}
    prediction = output.format_short(result.prediction.tolist())
    captions = {
        role: [
            f"{output.format_short(record['label'])}  #{record['example']}\n"
            f"{record['influence']:+.2g}"
            for record in records[role]
        ]
        for role in rows
    }
    if model.picture is not None:
        images = {
            role: model.transform(data.X).select_rows(rows[role][:10]).to_dense() for role in rows
        }
        groups = [
            (model.transform(x).to_dense(), [f"read as {prediction}"]),
            *((images[role], captions[role]) for role in rows),
        ]
        title = "The input; the examples for its prediction; those against"
        save_figure(
            grids.plot_image_groups(groups, model.picture, title),
            out or find_unused_path(Path("explain.png")),
        )
    elif out is not None:
        import numpy as np

        title = f"The examples for and against the prediction {prediction}"
        all_rows = np.concatenate(list(rows.values()))
        save_figure(
            plot_examples(data, all_rows, captions["supporters"] + captions["opponents"], title),
            out,
        )
    if model.picture is None:
        cells = {role: _decode_rows(model, data.X, rows[role]) for role in rows}
        query_inputs = _decode_rows(model, query.X, [index])[0]
        for role in rows:
            for record, values in zip(records[role], cells[role], strict=True):
                record["inputs"] = values
    if as_json:
        output.print_json({"prediction": result.prediction, "inputs": query_inputs} | records)
        return
    importances = model.report and model.report.importances
    column_names = [name for name in importances or query_inputs if name in query_inputs][
        :MAX_PRINTED_COLUMNS
    ]
    output.print_fields(
        {
            "prediction": prediction,
            "inputs": ", ".join(f"{n} {output.format_short(query_inputs[n])}" for n in column_names)
            or None,
        }
    )
    for title, role in ("For", "supporters"), ("Against", "opponents"):
        output.print_stdout(f"\n{title}:")
        _print_records([_flatten_record(record, column_names) for record in records[role]])


def _decode_rows(
    model: Model, X: Matrix, rows: Sequence[int] | np.ndarray
) -> list[dict[str, object]]:
    """Decode `rows` of `X` to values by column name. Zeros in sparse rows are omitted."""
    import numpy as np

    from bpfast.arrays.samples import is_sparse
    from bpfast.arrays.validation import create_sample_view

    dense = create_sample_view(X).select_rows(np.array(rows)).to_dense()
    columns = model.encoding.column_features
    schema_columns = {column.name: column for column in model.schema.inputs} if model.schema else {}
    return [
        {
            name: schema_columns[name].decode(row[span]) if schema_columns else row[span].item()
            for name, span in columns.items()
            if not is_sparse(X) or row[span.start]
        }
        for row in dense
    ]


def _flatten_record(record: dict, names: list[str]) -> dict:
    """Return `record` with its "inputs" replaced by one key for each of `names`."""
    flat = dict(record)
    inputs = flat.pop("inputs", {})
    return flat | {
        f"{name} (input)" if name in flat else name: inputs.get(name, 0) for name in names
    }
