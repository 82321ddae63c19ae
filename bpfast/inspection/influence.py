"""`explain`: the influence of each training example on one prediction.

An example's influence is how far the prediction's logit would fall, to first order, if the example
were left out: its gradient times the logit's gradient, through the inverse curvature of the cost.
The curvature is each layer's Kronecker approximation (δδᵀ) ⊗ (aaᵀ), which keeps the logit's
direction an outer product. So no matrix of examples by weights is ever built.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bpfast.arrays.custom_loss import LossFunction
from bpfast.arrays.samples import Inputs, is_sparse
from bpfast.arrays.validation import to_numeric_array
from bpfast.datasets.dataset import Dataset
from bpfast.errors import InputError, require_count
from bpfast.inspection.per_example import PerExample
from bpfast.model.model import Model
from bpfast.preprocessing.conversion import convert_features

MAX_SAMPLE_ROWS = 500  # They suffice to estimate the second moments of a layer's inputs.
MAX_SAMPLE_ITEMS = 2**22  # The sample is dense, so very wide rows must be fewer.
DAMPING = 1.0  # Added to each factor of the curvature, in units of its mean eigenvalue.


class Explanation(NamedTuple):
    prediction: np.ndarray
    output: int  # The unit whose `z` is explained.
    influences: np.ndarray  # Of each training example. A positive one raised that `z`.
    supporters: np.ndarray  # Indices into the training data, the strongest first.
    opponents: np.ndarray


def explain(
    model: Model,
    x: Inputs,
    X: Inputs | Dataset,
    y: Inputs | None = None,
    *,
    count: int = 50,
    output: int | None = None,
    loss: LossFunction | None = None,
) -> Explanation:
    """Find the training examples with the most influence on one prediction.

    Parameters
    ----------
    model : Model
    x : array_like, data frame or record
        The one example whose prediction is explained.
    X, y
        The training examples.
    count : int, default 50
        The most supporters, and the most opponents, to list.
    output : int, optional
        The index of the output to explain. By default it is that of the predicted class.
    loss : callable, optional
        A custom loss, in place of the model's.

    Returns
    -------
    Explanation
        It has `prediction`, `influences`, `supporters` and `opponents`.

    Examples
    --------
    >>> import bpfast
    >>> X, y = bpfast.load_digits()
    >>> result = bpfast.explain(bpfast.train(X, y, lam=1, iters=50), X[2112], X, y)
    >>> bool(y[result.supporters[0]] == result.prediction)
    True
    """
    require_count("count", count, 1)
    x = convert_features(x, model.schema)
    x = x if is_sparse(x) else np.atleast_2d(to_numeric_array(x, "x"))
    query_samples, h = model.transform(x), model.outputs(x)
    if query_samples.row_count != 1:
        raise InputError(f"explain takes one example, not {query_samples.row_count}")
    if output is None:
        output = 0 if model.targets.is_regression else int(h.argmax())
    if output not in range(h.shape[1]):
        raise InputError(f"the model has outputs 0 to {h.shape[1] - 1}, not {output!r}")
    # This target makes `a - y` 1 at `output` and 0 elsewhere, which gives the gradient of its `z`.
    query = PerExample(model, query_samples._replace(y=h - (np.arange(h.shape[1]) == output)))
    training = PerExample(model, model.replace_loss(loss).transform_labelled(X, y))
    sample_size = min(
        MAX_SAMPLE_ROWS, len(training), max(16, MAX_SAMPLE_ITEMS // model.member.sizes[0])
    )
    sample = np.linspace(0, len(training) - 1, sample_size).astype(np.int64)
    delta_pairs = zip(query.deltas, training.deltas, strict=True)
    input_pairs = zip(
        query.get_layer_inputs(np.array([0])), training.get_layer_inputs(sample), strict=True
    )
    delta_factors = [_solve_damped_moments(rows, own[0]) for own, rows in delta_pairs]
    input_factors = [_solve_damped_moments(rows, own[0]) for own, rows in input_pairs]
    influences = -training.project_gradients(delta_factors, input_factors) / len(training)
    order = np.argsort(-influences, kind="stable")
    highest, lowest = order[:count], order[::-1][:count]
    supporters, opponents = highest[influences[highest] > 0], lowest[influences[lowest] < 0]
    return Explanation(model.targets.decode(h)[0], output, influences, supporters, opponents)


def _solve_damped_moments(rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Multiply `vector` by the inverse of the damped second-moment matrix of `rows`."""
    rows = rows.astype(np.float64)
    row_count, width = rows.shape
    damping = DAMPING * np.einsum("ij,ij->", rows, rows) / width or 1.0
    if width <= row_count:
        return row_count * np.linalg.solve(rows.T @ rows + damping * np.eye(width), vector)
    inner = np.linalg.solve(rows @ rows.T + damping * np.eye(row_count), rows @ vector)  # Woodbury
    return row_count * (vector - inner @ rows) / damping
