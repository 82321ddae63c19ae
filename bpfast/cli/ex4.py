"""The `ex4` command: every step of the exercise, with the course's settings."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from bpfast.cli import options, output
from bpfast.cli.check import CHECK_LAMBDAS, print_check
from bpfast.cli.loading import load_data, load_model
from bpfast.cli.saving import check_figure_path, save_figure
from bpfast.cli.show import plot_random_examples

if TYPE_CHECKING:
    from bpfast.datasets.dataset import Dataset

COURSE_COSTS = {0.0: 0.287629, 1.0: 0.383770, 3.0: 0.576051}  # By λ, as the course prints them.


def _print_heading(title: str) -> None:
    output.print_stdout(f"\n== {title}")


def _find_course_file(directory: Path, name: str) -> Path | None:
    """Find `name` in `directory`, or where the course's archive unpacks it."""
    candidates = (
        directory / name,
        directory / "ex4" / name,
        directory / "machine-learning-ex4" / "ex4" / name,
    )
    return next((path for path in candidates if path.is_file()), None)


@click.command(epilog="Example: bpfast ex4 machine-learning-ex4/ex4")
@click.argument(
    "directory", type=click.Path(exists=True, file_okay=False, path_type=Path), default="."
)
@click.option(
    "--out",
    type=options.FILE,
    default="ex4-pictures",
    show_default=True,
    help="The output directory for the plots.",
)
@click.option(
    "--lambda",
    "lam",
    metavar="NUMBER",
    default="1",
    callback=options.create_parser_callback(options.parse_lambda),
    help="λ, the L2 regularisation strength for training.  [default: 1]",
)
@click.option("--iters", type=click.IntRange(1), default=50, show_default=True)
@options.seed
def ex4(directory: Path, out: Path, lam: float, iters: int, seed: int) -> None:
    """Walk through exercise 4, with the loop kernel and conjugate gradients.

    It uses ex4data1.mat and ex4weights.mat from DIRECTORY if they are there.
    """
    import bpfast
    from bpfast.inspection.gradient_check import create_check_problem
    from bpfast.plots import grids

    out.mkdir(parents=True, exist_ok=True)
    for name in "digits.png", "hidden.png":
        check_figure_path(out / name)
    _print_heading("Loading and showing the data")
    data = load_data(_find_course_file(directory, "ex4data1.mat"), {})
    X, y = data
    output.print_fields({"data": f"{data.source}: {X.shape[0]:,} examples, {X.shape[1]} inputs"})
    save_figure(plot_random_examples(data, seed), out / "digits.png")
    _evaluate_published_weights(_find_course_file(directory, "ex4weights.mat"), data)

    _print_heading("The sigmoid gradient")
    points = [-1, -0.5, 0, 0.5, 1]
    output.print_table(("z", "g'(z)"), ((z, f"{bpfast.sigmoid_gradient(z):.6f}") for z in points))

    _print_heading("Random initial weights")
    theta = bpfast.Network((X.shape[1], 25, len(set(y.tolist())))).random_weights(seed)
    output.print_stdout(f"{len(theta):,} weights, from {theta.min():.4f} to {theta.max():.4f}")

    _print_heading("The gradient check")
    network, weights, inputs, labels = create_check_problem()
    checks = [
        bpfast.check_gradient(bpfast.Objective(network, inputs, labels, value, "loop"), weights)
        for value in CHECK_LAMBDAS
    ]
    for value, result in zip(CHECK_LAMBDAS, checks, strict=True):
        print_check(value, {"loop": result})

    _print_heading(f"Training: {iters} iterations of conjugate gradients at λ = {lam:g}")
    model = bpfast.train(
        data, lam=lam, iters=iters, kernel="loop", optimizer="cg", scale="none", seed=seed
    )
    indices = sorted({0, *range(9, len(model.history), 10), len(model.history) - 1})
    output.print_table(("iteration", "cost"), ((n + 1, f"{model.history[n]:.6f}") for n in indices))

    _print_heading("Showing the hidden units, and predicting")
    save_figure(grids.plot_hidden_units(model), out / "hidden.png")
    output.print_stdout(f"Training set accuracy: {model.evaluate(X, y).accuracy:.2%}")
    if not all(checks):
        raise SystemExit(1)


def _evaluate_published_weights(path: Path | None, data: Dataset) -> None:
    from bpfast.objective import Objective

    _print_heading("The cost of the published weights")
    if path is None:
        output.print_stdout(
            "Skipped: ex4weights.mat is the course's own file. Name the DIRECTORY that holds it."
        )
        return
    model = load_model(path)
    samples = model.transform_labelled(*data)
    costs = {
        lam: Objective.from_samples(model.network, samples, lam, "loop", None)(model.theta)[0]
        for lam in COURSE_COSTS
    }
    output.print_table(
        ("λ", "cost", "the course's"),
        (
            (f"{lam:g}", f"{costs[lam]:.6f}", f"{expected:.6f}")
            for lam, expected in COURSE_COSTS.items()
        ),
    )
    output.print_stdout(f"Their accuracy: {model.evaluate(*data).accuracy:.2%}")
