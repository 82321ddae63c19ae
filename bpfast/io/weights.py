"""Loading of model files, and of `Theta` matrices as a model."""

from __future__ import annotations

import re
from itertools import pairwise
from pathlib import Path

import numpy as np

from bpfast.arrays.custom_loss import LossFunction
from bpfast.arrays.targets import REGRESSION_OUTPUTS, TargetEncoder, TargetType
from bpfast.ensemble import Ensemble
from bpfast.errors import InputError
from bpfast.io.arrays.formats import Variables, read_matrices
from bpfast.io.arrays.from_arrays import describe_variables, to_label_array
from bpfast.io.paths import list_files
from bpfast.io.streams import wrap_read_errors
from bpfast.model.archive import is_model_file, read_archive
from bpfast.model.model import Model
from bpfast.network import COURSE_SIZES, Network, unroll_layers
from bpfast.preprocessing.images import COURSE_IMAGE_SPEC
from bpfast.preprocessing.preprocessor import Preprocessor
from bpfast.system.atomic import FilePath

COURSE_CLASSES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 0)
DEFAULT_LAMBDA = 1.0


class UnknownShapeError(InputError):
    """The layer sizes of unrolled weights cannot be inferred from the given counts."""


def load(
    path: FilePath,
    *,
    inputs: int | None = None,
    outputs: int | None = None,
    loss: LossFunction | None = None,
) -> Model:
    """Load a saved model, or a MATLAB, Octave or NumPy file of `Theta` matrices.

    Parameters
    ----------
    path : str or path-like
        The file. A pattern such as "layer?.csv" names one file per layer.
    inputs, outputs : int, optional
        The input and output counts. Weights unrolled into one vector need them, unless they
        match the course's 400 and 10.
    loss : callable, optional
        The custom loss that the model was trained with, which a file does not store.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If the file holds neither a model nor finite weights that form a network.

    Examples
    --------
    >>> import pathlib, tempfile, bpfast
    >>> path = pathlib.Path(tempfile.mkdtemp(), "model.npz")
    >>> bpfast.train([[0], [1]], ["off", "on"]).save(path)
    >>> bpfast.load(path).predict([[1]]).tolist()
    ['on']
    """
    path, files = Path(path), list_files(path)
    with wrap_read_errors(path):
        if is_model_file(files[0]):
            if len(files) > 1:
                raise InputError(f"{path} matches {len(files)} files. Name one model")
            return Model.from_dict(read_archive(files[0]), files[0]).replace_loss(loss)
        contents = [read_matrices(file) for file in files]
        if len(files) == 1:
            variables = contents[0]
        else:
            variables = {
                f"{file.stem}.{name}": value
                for file, matrices in zip(files, contents, strict=True)
                for name, value in matrices.items()
            }
        theta, sizes = extract_weights(path, variables)
        if sizes is None:
            sizes = _infer_layer_sizes(path, len(theta), inputs, outputs)
            _reject_row_major_order(path, theta, sizes)
        if not np.isfinite(theta).all():
            raise InputError(f"{path} holds weights that are NaN or infinite")
        return _build_model(sizes, theta, variables).replace_loss(loss)


def extract_weights(path: Path, variables: Variables) -> tuple[np.ndarray, tuple[int, ...] | None]:
    """Return the weights in column-major order, and the layer sizes if the shapes give them."""
    prefixes = {name.rpartition(".")[0] for name in variables}
    # Integers are accepted because MATLAB stores integral doubles as integers.
    arrays = {
        name.rpartition(".")[2] if len(prefixes) == 1 else name: value
        for name, value in variables.items()
        if value.dtype.kind in "fiu" and value.size > 1 and value.ndim < 3
    }
    arrays.pop("classes", None)
    named = {n: v for n, v in arrays.items() if re.fullmatch(r"(?i)theta_?\d*(_?grad)?", n)}
    non_gradients = {n: v for n, v in named.items() if "grad" not in n.lower()}
    arrays = (
        non_gradients or named or {n: v for n, v in arrays.items() if n == "nn_params"} or arrays
    )
    if {"x", "y"} <= {name.lower() for name in arrays}:
        raise InputError(
            f"{path} holds data, where a model was expected: {describe_variables(variables)}"
        )
    order = sorted(arrays, key=lambda name: (len(name), name))
    layers = [np.array(arrays[name], np.float64) for name in order]
    if len(layers) == 1 and layers[0].size == max(layers[0].shape) and order != ["Theta1"]:
        return layers[0].ravel(), None
    if layers and all(layer.ndim == 2 for layer in layers):
        for chain in (layers, layers[::-1], *_find_layer_orders(layers)):
            if all(after.shape[1] == len(before) + 1 for before, after in pairwise(chain)):
                sizes = (chain[0].shape[1] - 1, *(len(layer) for layer in chain))
                return unroll_layers(chain), sizes
    raise InputError(
        f"{path} holds no weights that chain into a network, such as 25x401 and then 10x26: it has "
        f"{describe_variables(variables)}"
    )


def read_gradient(path: Path, network: Network) -> np.ndarray:
    """Read a gradient of `network`, stored unrolled or as one matrix per layer."""
    with wrap_read_errors(path):
        variables = read_matrices(path)
        named = {name: value for name, value in variables.items() if "grad" in name.lower()}
        unrolled = {
            name: value for name, value in named.items() if value.size == network.weight_count
        }
        if len(unrolled) > 1:
            raise InputError(
                f"{path} holds several gradients: {describe_variables(unrolled)}. Save one alone"
            )
        gradient, sizes = extract_weights(path, unrolled or named or variables)
    if len(gradient) != network.weight_count or sizes not in (None, network.sizes):
        raise InputError(
            f"{path} has {len(gradient):,} numbers, and a {network} network "
            f"{network.weight_count:,} weights. Each layer's gradient has a bias column too"
        )
    return gradient


def _find_layer_orders(layers: list[np.ndarray]) -> list[list[np.ndarray]]:
    """Return the orders of `layers` with compatible shapes, trying each layer as the first."""
    chains = []
    for first in layers if len(layers) <= 20 else []:
        chain, remaining = [first], [layer for layer in layers if layer is not first]
        while compatible := [layer for layer in remaining if layer.shape[1] == len(chain[-1]) + 1]:
            chain.append(compatible[0])
            remaining = [layer for layer in remaining if layer is not compatible[0]]
        if not remaining:
            chains.append(chain)
    return chains


def _infer_layer_sizes(
    path: Path, weight_count: int, inputs: int | None, outputs: int | None
) -> tuple[int, ...]:
    """Return the sizes of the network with one hidden layer that has `weight_count` weights."""
    input_count = inputs or COURSE_SIZES[0]
    output_counts = [outputs] if outputs else []
    if input_count == COURSE_SIZES[0]:
        output_counts.append(COURSE_SIZES[-1])
    for output_count in output_counts:
        hidden_count, remainder = divmod(
            weight_count - output_count, input_count + 1 + output_count
        )
        if hidden_count > 0 and remainder == 0:
            return input_count, hidden_count, output_count
    raise UnknownShapeError(
        f"{path} holds {weight_count:,} unrolled weights, which fit no network of "
        f"{input_count} inputs, one hidden layer and {outputs or COURSE_SIZES[-1]} outputs. "
        "Save each layer's matrix instead"
    )


def _reject_row_major_order(path: Path, theta: np.ndarray, sizes: tuple[int, ...]) -> None:
    """Raise if `theta` appears to be unrolled in row-major order.

    A unit's weights on adjacent inputs, such as pixels, are correlated. The lag of that correlation
    reveals the order.
    """
    first_layer = theta[: (sizes[0] + 1) * sizes[1]]
    if len(first_layer) < 1000 or sizes[1] == 1:
        return
    row_correlation, column_correlation = (
        first_layer[lag:] @ first_layer[:-lag] / (first_layer @ first_layer or 1)
        for lag in (1, sizes[1])
    )
    if row_correlation > max(0.15, 3 * column_correlation):
        raise create_row_major_error(path)


def create_row_major_error(path: Path) -> InputError:
    return InputError(
        f"{path} seems to be unrolled by row, where the course goes by column. "
        "Save each layer's matrix, or unroll them with ravel(order='F')"
    )


def _build_model(sizes: tuple[int, ...], theta: np.ndarray, variables: Variables) -> Model:
    """Build a model from weights alone. Activations are sigmoid unless `variables` names them."""
    settings = {n: v.item() for n, v in variables.items() if v.dtype.kind == "U" and v.size == 1}
    network = Network(
        sizes, settings.get("activation", "sigmoid"), settings.get("output_activation", "sigmoid")
    )
    output_count, is_course_network = sizes[-1], (sizes[0], sizes[-1]) == (400, 10)
    if network.output_activation in REGRESSION_OUTPUTS:
        default_type = TargetType.CONTINUOUS
    elif output_count > 1:
        default_type = TargetType.MULTICLASS
    else:
        default_type = TargetType.MULTILABEL
    target_type = TargetType(settings.get("form", default_type))
    classes, stored_classes = None, variables.get("classes")
    if (
        target_type is TargetType.MULTICLASS
        and stored_classes is not None
        and stored_classes.size == output_count
    ):
        classes = to_label_array(stored_classes)
    elif target_type is TargetType.MULTICLASS:
        classes, stored_classes = (
            np.array(COURSE_CLASSES) if is_course_network else np.arange(1, output_count + 1),
            None,
        )
    image_spec = COURSE_IMAGE_SPEC if is_course_network else None
    targets = TargetEncoder(target_type, output_count, classes)
    return Model(
        Preprocessor(
            sizes[0], targets, image_spec=image_spec, classes_are_inferred=stored_classes is None
        ),
        Ensemble(network, (theta,)),
        DEFAULT_LAMBDA,
    )
