"""The `check` command: verification of the kernels' gradients, or of a user's."""

from __future__ import annotations

from contextlib import suppress
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bpfast.cli import options, output
from bpfast.cli.loading import load_model_and_data

if TYPE_CHECKING:
    import numpy as np

    from bpfast.inspection.gradient_check import GradientCheck
    from bpfast.objective import Objective

CHECK_LAMBDAS: tuple[float, ...] = (0.0, 3.0)
COURSE_LAMBDAS = (0.0, 1.0, 3.0)
CAUSE_TEMPLATE = "  Likely cause: {}."
MAX_CHECK_EXAMPLES = 5000
MAX_CHECK_WORK = 2**26  # The limit on examples times weights, the cost of each finite difference.


def _parse_cost(text: str) -> Decimal:
    with suppress(InvalidOperation):
        if (cost := Decimal(text)).is_finite():
            return cost
    raise click.BadParameter(f"{text!r} is not a finite number. A NaN often comes from log(0)")


@click.command(
    epilog="Example: bpfast check ex4weights.mat ex4data1.mat --gradient grad.txt --lambda 1"
)
@click.argument("model_path", metavar="[MODEL", type=options.FILE, required=False)
@click.argument("data_path", metavar="[DATA]]", type=options.FILE, required=False)
@options.given_lambda
@click.option(
    "--gradient", type=options.FILE, help="Your own gradient at MODEL, to compare with bpfast's."
)
@click.option(
    "--cost",
    metavar="J",
    callback=options.create_parser_callback(_parse_cost),
    help="Your own cost at MODEL. It is compared to the precision that you give.",
)
@options.reading
@options.as_json
def check(
    model_path: Path | None,
    data_path: Path | None,
    lam: float | None,
    gradient: Path | None,
    cost: Decimal | None,
    as_json: bool,
    **read_settings: object,
) -> None:
    """Check each kernel's gradient, or your own cost and gradient, in float64. Exits 1 if it fails.

    Without MODEL it uses the exercise's 3-5-3 network, at λ = 0 and 3 unless --lambda is given.
    """
    import numpy as np

    from bpfast import kernels
    from bpfast.inspection.gradient_check import check_gradient, create_check_problem
    from bpfast.objective import Objective

    if model_path is None:
        network, theta, X, y = create_check_problem()
        samples, lambdas = Objective(network, X, y, kernel="vectorised").samples, CHECK_LAMBDAS
    else:
        model, data = load_model_and_data(model_path, data_path, read_settings)
        network, theta = model.network, model.theta.astype(np.float64)
        model.theta = theta
        samples, lambdas = model.transform_labelled(*data), (model.lam,)
        model.evaluate(data)  # It rejects NaN.
    lambdas = lambdas if lam is None else (lam,)
    objective = Objective.from_samples(network, samples, lambdas[0], "vectorised", None)
    if gradient is not None or cost is not None:
        # A file of Theta matrices has no λ.
        if lam is None and (model_path is None or model.run is None):
            objective = _find_matching_lambda(objective, theta, gradient, cost)
        raise SystemExit(0 if _check_user_results(objective, theta, gradient, cost, as_json) else 1)

    count = min(samples.row_count, MAX_CHECK_EXAMPLES)
    if count * network.weight_count > MAX_CHECK_WORK:
        count = min(count, max(16, MAX_CHECK_WORK // 16 // network.weight_count))
    if count < samples.row_count:
        samples = samples.select_rows(np.linspace(0, samples.row_count - 1, count).astype(int))
        output.print_stderr(f"Checking on {count:,} of the examples.")
    results = {
        (value, kernel): check_gradient(
            Objective.from_samples(network, samples, value, kernel, None), theta
        )
        for value in lambdas
        for kernel in kernels.KERNEL_NAMES
    }
    passed = all(results.values())
    max_difference = float(np.max([float(result) for result in results.values()]))
    if as_json:
        checks = [
            {"lambda": value, "kernel": name, **result._asdict()}
            for (value, name), result in results.items()
        ]
        output.print_json(
            {
                "cost": objective(theta)[0],
                "relative_difference": max_difference,
                "passed": passed,
                "checks": checks,
            }
        )
    else:
        for value in lambdas:
            print_check(value, {kernel: results[value, kernel] for kernel in kernels.KERNEL_NAMES})
        output.print_stdout(f"The check {'passed' if passed else 'FAILED'}.")
    if not passed:
        raise SystemExit(1)


def print_check(lam: float, results: dict[str, GradientCheck]) -> None:
    first = next(iter(results.values()))
    output.print_stdout(f"At λ = {lam:g} the cost is {first.cost:.15f}.\n")
    header = [f"{kernel}: {column}" for kernel in results for column in ("numerical", "analytic")]
    columns = [
        column for result in results.values() for column in (result.numerical, result.analytic)
    ]
    rows = zip(
        first.indices, *([f"{value:.10f}" for value in column] for column in columns), strict=True
    )
    output.print_table(("weight", *header), rows)
    output.print_stdout()
    for kernel, result in results.items():
        outcome = "under" if result.passed else "NOT under"
        output.print_stdout(
            f"{kernel:<11} relative difference {float(result):.1e}, "
            f"{outcome} {result.tolerance:.0e}"
        )
    output.print_stdout()


def _compute_cost_tolerance(cost: Decimal) -> float:
    """Return half a unit in the last digit of `cost`, at most 0.1%, plus rounding error."""
    last_digit = min(10.0 ** int(cost.as_tuple().exponent), 2e-3 * abs(float(cost)))
    return last_digit / 2 + 1e-7 * abs(float(cost))


def _find_matching_lambda(
    objective: Objective, theta: np.ndarray, gradient_path: Path | None, cost: Decimal | None
) -> Objective:
    """Return the objective at the course's λ for which the user's results are correct, if any."""
    from bpfast.inspection.diagnosis import diagnose_gradient
    from bpfast.io.weights import read_gradient

    gradient = None if gradient_path is None else read_gradient(gradient_path, objective.network)
    for lam in objective.lam, *COURSE_LAMBDAS:
        candidate = objective.replace_lambda(lam)
        if cost is not None:
            error = abs(float(cost) - candidate(theta)[0])
            if error > _compute_cost_tolerance(cost):
                continue
        if gradient is None or not any(
            layer.where for layer in diagnose_gradient(candidate, theta, gradient)
        ):
            return candidate
    return objective


def _check_user_results(
    objective: Objective,
    theta: np.ndarray,
    gradient_path: Path | None,
    user_cost: Decimal | None,
    as_json: bool,
) -> bool:
    """Print the diagnosis of the user's cost and gradient. Return whether both are correct."""
    from bpfast.inspection.diagnosis import diagnose_cost, diagnose_gradient
    from bpfast.io.weights import read_gradient

    cost, passed = objective(theta)[0], True
    lines = [f"At λ = {objective.lam:g} the cost is {cost:.15f}."]
    report: dict[str, object] = {}
    if user_cost is not None:
        tolerance = _compute_cost_tolerance(user_cost)
        passed = abs(float(user_cost) - cost) <= tolerance
        causes = () if passed else diagnose_cost(objective, theta, float(user_cost), tolerance)
        report |= {"your_cost": float(user_cost), "cost_causes": causes}
        lines += [
            f"Your cost is {'correct' if passed else 'wrong'} for λ = {objective.lam:g}.",
            *map(CAUSE_TEMPLATE.format, causes),
        ]
    if gradient_path is not None:
        diagnoses = diagnose_gradient(
            objective, theta, read_gradient(gradient_path, objective.network)
        )
        is_correct = not any(outcome.where for outcome in diagnoses)
        max_difference = max(outcome.relative_difference for outcome in diagnoses)
        report |= {
            "relative_difference": max_difference,
            "layers": [layer._asdict() for layer in diagnoses],
        }
        for number, (difference, where, causes) in enumerate(diagnoses, 1):
            outcome = f"differs in {where}" if where else "matches"
            lines.append(f"Theta{number} {outcome} (relative difference {difference:.1e}).")
            lines += map(CAUSE_TEMPLATE.format, causes)
        lines.append(
            f"Your gradient is {'correct' if is_correct else 'wrong'} for λ = {objective.lam:g}."
        )
        passed &= is_correct
    if as_json:
        output.print_json({"cost": cost, "lambda": objective.lam, "passed": passed} | report)
    else:
        for line in lines:
            output.print_stdout(line)
    return passed
