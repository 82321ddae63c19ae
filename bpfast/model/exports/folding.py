"""Folding of affine scalings into the weights of the first and the last layer."""

from __future__ import annotations

import numpy as np

from bpfast.arrays.samples import Scaling
from bpfast.network import Network, Output


def fold_scalings(
    network: Network,
    theta: np.ndarray,
    input_scaling: Scaling | None = None,
    target_scaling: Scaling | None = None,
) -> list[np.ndarray]:
    """Return the layers' matrices in float64. `network` has the model's own output activation."""
    layers = network.layers(theta.astype(np.float64))
    first, last = layers[0], layers[-1]
    if input_scaling is not None:
        first[:, 1:] *= input_scaling.factor
        first[:, 0] -= first[:, 1:] @ input_scaling.shift
    if target_scaling is not None and network.output_activation is Output.EXP:
        last[:, 0] -= np.log(target_scaling.factor)
    elif target_scaling is not None:
        last /= target_scaling.factor[:, None]
        last[:, 0] += target_scaling.shift
    return layers
