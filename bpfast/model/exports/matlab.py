"""`Theta1`, `Theta2` and so on, for MATLAB and Octave."""

from __future__ import annotations

import io

import numpy as np
from scipy.io import savemat

from bpfast.ensemble import Ensemble
from bpfast.errors import InputError, format_option
from bpfast.model.exports.folding import fold_scalings
from bpfast.preprocessing.preprocessor import Preprocessor


def render_model(preprocessor: Preprocessor, ensemble: Ensemble, name: str) -> bytes:
    if not preprocessor.is_affine:
        raise InputError(
            "cannot export to .mat: the model clips its inputs or uses a piecewise-linear "
            "encoding, which Theta matrices cannot represent. Export to .onnx or .c, or train a "
            f"single network with {format_option('lam', 'auto')}"
        )
    network, targets = ensemble.merged_network, preprocessor.targets
    layers = fold_scalings(network, ensemble.merged_theta, preprocessor.scaling, targets.scaling)
    variables: dict[str, object] = {
        "activation": network.activation.name.lower(),
        "output_activation": network.output_activation.name.lower(),
        "form": targets.target_type.value,
    }
    if (classes := targets.classes) is not None and preprocessor.is_for_course_digits:
        # The course orders its outputs 1 to 9, then 0. An unsigned 0 - 1 would wrap around.
        layers[-1] = layers[-1][np.argsort((classes.astype(np.int64) - 1) % 10)]
    elif classes is not None:
        variables["classes"] = classes.astype(object if classes.dtype.kind == "U" else np.float64)
    file = io.BytesIO()
    savemat(file, {f"Theta{n}": Theta for n, Theta in enumerate(layers, 1)} | variables)
    return file.getvalue()
