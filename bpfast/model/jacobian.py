"""Derivatives of a model's predictions by the user's features, by the chain rule."""

from __future__ import annotations

import numpy as np

from bpfast.arrays.samples import SampleView, is_sparse
from bpfast.arrays.targets import TargetEncoder
from bpfast.arrays.validation import require_finite
from bpfast.ensemble import Ensemble, average_arrays
from bpfast.kernels.vectorised import OUTPUT_DERIVATIVES, apply_output_activation
from bpfast.network import Network, Output
from bpfast.preprocessing.preprocessor import Preprocessor
from bpfast.system.limits import require_memory

BLOCK_ITEMS = 2**19


def compute_jacobian(
    preprocessor: Preprocessor, ensemble: Ensemble, samples: SampleView, threads: int | None
) -> np.ndarray:
    from bpfast.kernels.tiled.input_jacobian import compute_logits_and_jacobian

    (network, thetas), numeric_features = ensemble.terms, preprocessor.numeric_features
    output_count, blocks = network.sizes[-1], []
    require_memory(16 * samples.row_count * output_count * len(numeric_features), "the Jacobian")
    require_finite(samples)
    block_rows = max(64, BLOCK_ITEMS // (output_count * network.sizes[0]))
    for start in range(0, samples.row_count, block_rows):
        X = samples.X[start : start + block_rows]
        block = samples._replace(X=X.toarray() if is_sparse(X) else X)
        results = [compute_logits_and_jacobian(network, theta, block, threads) for theta in thetas]
        logits, jacobian = map(average_arrays, zip(*results, strict=True))
        jacobian = _chain_input_transform(block, jacobian)
        jacobian = _chain_output_transform(ensemble.member, preprocessor.targets, logits, jacobian)
        has_indicators = len(numeric_features) < preprocessor.width
        blocks.append(jacobian[..., numeric_features] if has_indicators else jacobian)
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def _chain_input_transform(samples: SampleView, jacobian: np.ndarray) -> np.ndarray:
    """At a clipping bound, the derivative is the one from the right."""
    scaling, bounds, indices = samples.scaling, samples.bounds, samples.feature_indices
    if scaling is not None:
        jacobian *= scaling.factor
    if bounds is not None:
        X = samples.to_dense() if indices is None else samples.to_dense()[:, indices]
        jacobian *= ((bounds.low <= X) & (bounds.high > X))[:, None]
    if indices is None:
        return jacobian
    by_feature = np.zeros((*jacobian.shape[:2], samples.X.shape[1]), jacobian.dtype)
    for input_index, feature_index in enumerate(indices):
        by_feature[..., feature_index] += jacobian[..., input_index]
    return by_feature


def _chain_output_transform(
    network: Network, targets: TargetEncoder, logits: np.ndarray, jacobian: np.ndarray
) -> np.ndarray:
    """Convert the Jacobian of the logits, in place, to that of the values or probabilities."""
    output, h = network.output_activation, apply_output_activation(network, logits)
    if output is Output.SOFTMAX or targets.is_single_label:
        factors = targets.compute_probabilities(h, output)
        if output is Output.SIGMOID:  # The probabilities are the softmax of log(h).
            jacobian *= 1 - h[..., None]
        jacobian -= np.einsum("ek,eki->ei", factors, jacobian)[:, None]
    else:
        factors = OUTPUT_DERIVATIVES[output](h) / (targets.scaling.factor if targets.scaling else 1)
    jacobian *= factors[..., None]
    return jacobian
