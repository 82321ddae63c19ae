"""The `trace` command: steps 1-5 of backpropagation for one example."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from bpfast.cli import options, output
from bpfast.cli.loading import find_example_index, load_model_and_data
from bpfast.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from bpfast.arrays.samples import Matrix
    from bpfast.model.model import Model

MAX_PRINTED_VALUES = 30


@click.command(epilog="Example: bpfast trace ex4weights.mat --example 1200")
@options.model
@options.data
@click.option(
    "--example", type=int, default=0, metavar="I", help="The example, counted from 0.  [default: 0]"
)
@options.given_lambda
@click.option("--full", is_flag=True, help="Print every number of the large arrays.")
@options.reading
@options.as_json
def trace(
    model_path: Path,
    data_path: Path | None,
    example: int,
    lam: float | None,
    full: bool,
    as_json: bool,
    **read_settings: object,
) -> None:
    """Show steps 1-5 for one example: each a, z, δ and Δ."""
    model, data = load_model_and_data(model_path, data_path, read_settings)
    index, lam = find_example_index(data, example), model.lam if lam is None else lam
    X, y = (part[index : index + 1] for part in data)
    loss, steps = _compute_steps(model, X, y, lam, data.X.shape[0])
    label = y[0].tolist()
    prediction = model.targets.decode(next(model.iterate_outputs(X)))[0].tolist()
    if as_json:
        arrays = {name.split()[0]: array for step in steps.values() for name, array in step.items()}
        output.print_json(
            {"example": example, "label": label, "prediction": prediction, "loss": loss} | arrays
        )
        return
    output.print_fields(
        {
            "example": f"{example} of {data.source}",
            "label": label,
            "prediction": prediction,
            "loss": f"{loss:.6f}",
        }
    )
    for title, arrays in steps.items():
        output.print_stdout(f"\n{title}")
        for name, array in arrays.items():
            output.print_stdout(
                f"  {name}   ({'x'.join(map(str, array.shape))})\n    {_format_array(array, full)}"
            )


def _format_array(array: np.ndarray, full: bool) -> str:
    import numpy as np

    limit, formatter = array.size if full else MAX_PRINTED_VALUES, {"float_kind": "{:10.4g}".format}
    return np.array2string(array + 0.0, 99, threshold=limit, formatter=formatter, prefix="    ")  # type: ignore[arg-type]


def _compute_steps(
    model: Model, X: Matrix, y: np.ndarray, lam: float, m: int
) -> tuple[float, dict[str, dict[str, np.ndarray]]]:
    """Return the example's loss, and the arrays of each step by formula."""
    import numpy as np

    from bpfast.kernels.vectorised import backpropagate
    from bpfast.network import zero_bias_column

    Thetas = model.network.layers(model.theta)
    samples = model.transform_labelled(X, y)
    if samples.loss is not None:
        raise InputError(
            "trace shows step 2 of the built-in losses, and this model has a custom loss"
        )
    block = next(samples.iterate_blocks(model.targets.output_count))
    if not np.isfinite(block[0]).all():
        raise InputError("the example holds a value that is NaN or infinite")
    a, z, losses, delta, Delta = backpropagate(model.network, Thetas, *block)
    layer_count = len(a)
    forward = {"a1 = [1; x]" + ("" if model.scaling is None else ", scaled"): np.append(1, a[0])}
    for n in range(2, layer_count + 1):
        forward[f"z{n} = Θ{n - 1} a{n - 1}"] = z[n - 2][0]
        if n < layer_count:
            forward[f"a{n} = [1; g(z{n})]"] = np.append(1, a[n - 1])
    forward[f"a{layer_count} = g(z{layer_count})"] = a[-1][0]
    hidden = {
        f"δ{n} = (Θ{n}ᵀ δ{n + 1})(2:end) .* g'(z{n})": delta[n - 2][0]
        for n in range(layer_count - 1, 1, -1)
    }
    gradients = {}
    for n, Theta in enumerate(Thetas, 1):
        gradients[f"D{n} = Δ{n}/m + (λ/m) Θ{n}, outside the bias column"] = (
            Delta[n - 1] + lam * zero_bias_column(Theta)
        ) / m
    return float(losses[0]), {
        "Step 1: forward": forward,
        "Step 2: output delta": {
            "y": block[1][0],
            f"δ{layer_count} = a{layer_count} - y": delta[-1][0],
        },
        "Step 3: hidden delta": hidden,
        "Step 4: accumulate": {
            f"Δ{n} += δ{n + 1} a{n}ᵀ": Delta[n - 1] for n in range(layer_count - 1, 0, -1)
        },
        f"Step 5: average, with m = {m} and λ = {lam:g}; Δ is of this example alone": gradients,
    }
