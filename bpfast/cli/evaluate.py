"""The `evaluate` command."""

from __future__ import annotations

from pathlib import Path

import click

from bpfast.cli import options, output, summary
from bpfast.cli.loading import align_model, load_model, open_data
from bpfast.text import join_truncated


@click.command(epilog="Example: bpfast evaluate model.npz test.csv")
@options.model
@options.data
@options.given_lambda
@options.reading
@options.threads
@options.cluster
@options.as_json
def evaluate(
    model_path: Path,
    data_path: Path | None,
    lam: float | None,
    threads: int | None,
    cluster: str | None,
    as_json: bool,
    **read_settings: object,
) -> None:
    """Print the metrics of MODEL on DATA: overall, and for each class or output."""
    model = load_model(model_path, data_path, read_settings)
    model.threads = threads
    with open_data(data_path, read_settings, model.encoding, cluster, prefers_test_set=True) as (
        partitions,
        _,
    ):
        model = align_model(model, model_path, partitions)
        result = model.evaluate(partitions, lam=lam)
    lam = model.lam if lam is None else lam
    if result.unseen:
        names = join_truncated(map(repr, result.unseen))
        output.print_stderr(
            f"Labels that the model has not seen count as errors, and add no loss: {names}."
        )
    report = summary.serialize_evaluation(model, result, lam)
    if as_json:
        output.print_json(report)
        return
    output.print_fields(
        {
            "examples": f"{result.examples:,}",
            "cost": f"{result.cost:.6f} at λ = {lam:g}",
            "loss": f"{result.loss:.6f}",
        }
    )
    summary.print_scores(result)
    titles = {
        "mae": "MAE",
        "auc": "AUC",
        "f1": "F1",
        "log_loss": "log loss",
        "brier": "Brier score",
    }
    output.print_fields(
        {titles[n]: f"{report[n]:.6g}" for n in titles if report.get(n) is not None}
    )
    if outputs := report.get("by_output"):
        output.print_stdout()
        rows = [
            [name, *(f"{n:.4g}" for n in metrics)] for name, *metrics in map(dict.values, outputs)
        ]
        output.print_table(["output", *map(str.upper, list(outputs[0])[1:])], rows)
    if classes := report["classes"]:
        output.print_stdout()
        output.print_table(
            ("class", "examples", "correct", "recall", "precision"),
            (
                (
                    row["class"],
                    row["examples"],
                    row["right"],
                    _format_percentage(row["right"], row["examples"]),
                    _format_percentage(row["right"], row["predicted"]),
                )
                for row in classes
            ),
        )


def _format_percentage(count: int, total: int) -> str:
    return f"{count / total:.2%}" if total else "-"
