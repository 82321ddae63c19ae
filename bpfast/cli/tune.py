"""The `tune` command."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from bpfast.cli import options, output, summary
from bpfast.cli.loading import load_data
from bpfast.cli.saving import (
    DEFAULT_MODEL_PATH,
    check_figure_path,
    check_model_path,
    save_figure,
    save_model,
)
from bpfast.system.atomic import find_unused_path
from bpfast.training.options import FOLDS, TUNED_HIDDEN, TUNED_LAMBDAS


@click.command(epilog="Example: bpfast tune wine.csv --lambda 0.1,1,10 --hidden 25 --hidden 64,32")
@options.data
@click.option(
    "--lambda",
    "lam",
    metavar="NUMBERS",
    multiple=True,
    callback=options.create_parser_callback(
        lambda text: [options.parse_lambda(n) for n in text.split(",") if n != "auto"]
    ),
    help=f"The λ values to try, comma-separated.  "
    f"[default: {options.format_numbers(TUNED_LAMBDAS)}]",
)
@click.option(
    "--hidden",
    metavar="SIZES",
    multiple=True,
    callback=options.create_parser_callback(options.parse_sizes),
    help="One network's hidden sizes. Repeatable.  "
    f"[default: {', then '.join(map(options.format_numbers, TUNED_HIDDEN))}]",
)
@click.option(
    "--folds",
    type=click.IntRange(2),
    default=FOLDS,
    show_default=True,
    help="The number of cross-validation folds.",
)
@click.option(
    "--plot", type=options.FILE, help="The chart.  [default: the model's name, with .tune.png]"
)
@options.fitting
@options.reading
@options.as_json
def tune(
    data_path: Path | None, out: Path | None, plot: Path | None, as_json: bool, **settings: Any
) -> None:
    """Cross-validate λ and hidden sizes, and save the best single network.

    If the best value is at the end of a default list, the list is extended while the loss falls.
    """
    from bpfast import api
    from bpfast.plots import charts

    read_settings = options.pop_read_settings(settings)
    check_model_path(out, data_path, read_settings["target_file"])
    plot = plot or find_unused_path((out or DEFAULT_MODEL_PATH).with_suffix(".tune.png"))
    check_figure_path(plot, data_path, read_settings["target_file"])
    settings["lam"] = [value for values in settings["lam"] for value in values] or None
    settings["hidden"] = settings["hidden"] or None
    table, best, model = api.tune(load_data(data_path, read_settings), **settings)
    path, score_name = (
        save_model(model, out),
        "R²" if model.targets.task == "regress" else "accuracy",
    )
    save_figure(charts.plot_tuning_results(table, best, score_name), plot, is_quiet=True)
    if as_json:
        rows = [row._asdict() | {"lambda": row.lam} for row in table]
        rows = [{key: value for key, value in row.items() if key != "lam"} for row in rows]
        output.print_json(
            {"best": rows[table.index(best)], "table": rows, "model": path, "plot": plot}
        )
        return

    def format_sizes(hidden: tuple[int, ...]) -> str:
        return ",".join(map(str, hidden)) or "none"

    output.print_table(
        (
            "hidden",
            "lambda",
            f"training {score_name}",
            f"held-out {score_name}",
            "spread",
            "held-out loss",
            "",
        ),
        (
            (
                format_sizes(row.hidden),
                f"{row.lam:g}",
                *(
                    f"{metric:.4f}"
                    for metric in (row.training_score, row.score, row.spread, row.loss)
                ),
                "best" if row is best else "",
            )
            for row in table
        ),
    )
    output.print_stdout()
    if model.report is not None:
        summary.print_held_out_report(model, model.report)
    output.print_fields(
        {
            "best": f"--hidden {format_sizes(best.hidden)} --lambda {best.lam:g}",
            "model": path,
            "plot": plot,
        }
    )
