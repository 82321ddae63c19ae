"""Run exported models in the runtimes that they target."""

import ctypes
import shutil
import subprocess

import numpy as np
import onnxruntime
from conftest import require_available

from bpfast.model.exports import c99


def run_octave(script, directory):
    require_available(shutil.which("octave-cli"), "Octave is not installed")
    process = subprocess.run(
        ["octave-cli", "--eval", script], cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


def run_onnx(model, X, directory):
    """Export `model` to ONNX, and return the graph's first output for `X`."""
    model.export(directory / "m.onnx")
    session = onnxruntime.InferenceSession(directory / "m.onnx")
    is_double = session.get_inputs()[0].type == "tensor(double)"
    return session.run(None, {"X": np.asarray(X, np.float64 if is_double else np.float32)})[0]


def compile_c_export(model, directory, name="network"):
    """Export `model` to `name`.c, compile it, and return a function from rows to its outputs."""
    require_available(shutil.which("gcc"), "gcc is not installed")
    model.export(directory / f"{name}.c")
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["gcc", *flags, f"{name}.c", "-o", "m.so", "-lm"], cwd=directory, check=True)
    c_function = getattr(ctypes.CDLL(str(directory / "m.so")), c99.make_function_name(name))

    def predict_rows(rows):
        rows = np.ascontiguousarray(rows, float)
        outputs = np.empty((len(rows), model.targets.output_count))
        for row, row_outputs in zip(rows, outputs, strict=True):
            c_function(row.ctypes, row_outputs.ctypes)
        return outputs

    return predict_rows
