"""A model for other programs. Each format is one module, and takes raw features."""

from __future__ import annotations

import importlib
from pathlib import Path

from bpfast.ensemble import Ensemble
from bpfast.errors import InputError
from bpfast.preprocessing.preprocessor import Preprocessor
from bpfast.system.atomic import FilePath

FORMAT_MODULES = {".mat": "matlab", ".onnx": "onnx", ".c": "c99"}


def render_export(preprocessor: Preprocessor, ensemble: Ensemble, path: FilePath) -> bytes:
    """Return the contents for `path`, whose suffix selects the format."""
    if (name := FORMAT_MODULES.get(Path(path).suffix.lower())) is None:
        raise InputError(f"cannot export to {path}: end its name with {', '.join(FORMAT_MODULES)}")
    module = importlib.import_module(f"{__name__}.{name}")
    return module.render_model(preprocessor, ensemble, Path(path).stem)
