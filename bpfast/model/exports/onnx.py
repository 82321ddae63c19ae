"""An ONNX graph.

Its inputs and outputs are float32, unless their offset or their magnitude needs float64.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import numpy as np

from bpfast.arrays.samples import Scaling
from bpfast.ensemble import Ensemble
from bpfast.errors import import_optional
from bpfast.network import Output
from bpfast.preprocessing.preprocessor import Preprocessor

if TYPE_CHECKING:
    from onnx import NodeProto, TensorProto, ValueInfoProto

OPSET, IR_VERSION = 17, 8
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# Beyond these offsets from 0, in standard deviations, float32 rounds a value by too much.
MAX_FLOAT32_INPUT_OFFSET, MAX_FLOAT32_OUTPUT_OFFSET = 1e4, 1e3
MAX_FLOAT32_WEIGHT = 100  # The sums of larger weights cancel, as in a least-squares solution.
MAX_FLOAT32_FACTOR = 1e25  # It leaves room for values far outside the training range.


def _choose_dtype(scaling: Scaling | None, max_offset: float) -> np.dtype:
    if scaling is None:
        return FLOAT32
    factors = abs(scaling.factor[scaling.factor != 0])
    is_extreme = (factors > MAX_FLOAT32_FACTOR) | (factors < 1 / MAX_FLOAT32_FACTOR)
    is_offset = abs(scaling.shift * scaling.factor) > max_offset
    is_huge = abs(scaling.shift) > MAX_FLOAT32_FACTOR  # A constant column has a factor of 0.
    return FLOAT64 if is_extreme.any() or is_offset.any() or is_huge.any() else FLOAT32


def choose_input_dtype(preprocessor: Preprocessor) -> np.dtype:
    return _choose_dtype(preprocessor.scaling, MAX_FLOAT32_INPUT_OFFSET)


def choose_output_dtype(preprocessor: Preprocessor) -> np.dtype:
    """Features with a large offset make the outputs float64 too."""
    scalings = preprocessor.scaling, preprocessor.targets.scaling
    return np.result_type(*(_choose_dtype(each, MAX_FLOAT32_OUTPUT_OFFSET) for each in scalings))


class _Graph:
    """Each node's floating-point constants take `dtype`, which `cast_value` changes."""

    def __init__(self, dtype: np.dtype) -> None:
        self.onnx, self.dtype = import_optional("onnx", "onnx"), dtype
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_node(
        self, operator: str, *inputs: str | float | np.ndarray, name: str = "", **attributes: int
    ) -> str:
        """Each of `inputs` is the name of an earlier node, or a constant."""
        names = [each if isinstance(each, str) else self._add_constant(each) for each in inputs]
        name = name or f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, names, [name], **attributes))
        return name

    def _add_constant(self, value: float | np.ndarray) -> str:
        array, name = np.asarray(value), f"constant{len(self.constants)}"
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def cast_value(self, value: str, dtype: np.dtype) -> str:
        if dtype == self.dtype:
            return value
        self.dtype = dtype
        return self.add_node("Cast", value, to=self.onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def describe_tensor(self, name: str, dtype: np.dtype, *shape: int) -> ValueInfoProto:
        helper = self.onnx.helper
        element_type = helper.np_dtype_to_tensor_dtype(dtype)
        return helper.make_tensor_value_info(name, element_type, ["examples", *shape])


def _add_preprocessing(graph: _Graph, x: str, preprocessor: Preprocessor) -> str:
    """It works in float64, in which the constants are exact."""
    if preprocessor.schema is None and preprocessor.scaling is None:
        return x
    x = graph.cast_value(x, FLOAT64)
    if (schema := preprocessor.schema) is not None:
        is_missing = graph.add_node("IsNaN", x)
        for sentinels in schema.sentinel_rows:
            is_missing = graph.add_node("Or", is_missing, graph.add_node("Equal", x, sentinels))
        x = graph.add_node("Where", is_missing, schema.fill_values, x)
    if preprocessor.feature_indices is not None:
        x = graph.add_node("Gather", x, preprocessor.feature_indices, axis=1)
    if (bounds := preprocessor.bounds) is not None:
        x = graph.add_node("Min", graph.add_node("Max", x, bounds.low), bounds.high)
    if (scaling := preprocessor.scaling) is not None:
        x = graph.add_node("Mul", graph.add_node("Sub", x, scaling.shift), scaling.factor)
    return x


def _add_networks(graph: _Graph, x: str, ensemble: Ensemble) -> str:
    """Return the mean logits."""
    (network, thetas), logits = ensemble.terms, []
    for theta in thetas:
        z = ""
        for Theta in network.layers(theta):
            a = graph.add_node(network.activation.name.capitalize(), z) if z else x
            z = graph.add_node("Gemm", a, np.ascontiguousarray(Theta[:, 1:].T), Theta[:, 0])
        logits.append(z)
    return graph.add_node("Div", graph.add_node("Sum", *logits), float(len(logits)))


def _choose_network_dtype(ensemble: Ensemble, preprocessor: Preprocessor) -> np.dtype:
    has_large_weights = max(abs(theta).max() for theta in ensemble.thetas) > MAX_FLOAT32_WEIGHT
    return FLOAT64 if has_large_weights else choose_output_dtype(preprocessor)


def render_model(preprocessor: Preprocessor, ensemble: Ensemble, name: str) -> bytes:
    targets, output = preprocessor.targets, ensemble.member.output_activation
    input_dtype, output_dtype = choose_input_dtype(preprocessor), choose_output_dtype(preprocessor)
    graph = _Graph(input_dtype)
    add_node, helper = graph.add_node, graph.onnx.helper
    x = _add_preprocessing(graph, "X", preprocessor)
    x = graph.cast_value(x, _choose_network_dtype(ensemble, preprocessor))
    z = graph.cast_value(_add_networks(graph, x, ensemble), output_dtype)
    values = add_node(output.name.capitalize(), z)
    if targets.scaling is not None:
        values = add_node(
            "Add", add_node("Div", values, targets.scaling.factor), targets.scaling.shift
        )
    matrices = [add_node("Identity", values, name="outputs")]
    if targets.is_single_label:
        logs = z
        if (
            output is Output.SIGMOID
        ):  # From z, since a runtime's fast sigmoid rounds small values to 0.
            softplus = add_node(
                "Log", add_node("Add", add_node("Exp", add_node("Neg", add_node("Abs", z))), 1.0)
            )
            logs = add_node("Sub", add_node("Min", z, 0.0), softplus)
        matrices.append(add_node("Softmax", logs, name="probabilities"))
    outputs = [
        graph.describe_tensor(matrix, output_dtype, targets.output_count) for matrix in matrices
    ]
    if (classes := targets.classes) is not None:
        classes = classes.astype(object) if classes.dtype.kind == "U" else classes
        if classes.dtype.kind == "f":  # Fractional labels must not be rounded.
            graph.dtype = classes.dtype
        label = add_node("Gather", classes, add_node("ArgMax", z, axis=1, keepdims=0), name="label")
        outputs.append(graph.describe_tensor(label, classes.dtype))
    inputs = [graph.describe_tensor("X", input_dtype, preprocessor.width)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "bpfast", inputs, outputs, graph.constants),
        producer_name="bpfast",
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    helper.set_model_props(model, {"inputs": json.dumps(preprocessor.feature_names)})
    return model.SerializeToString()
