"""The `export` command."""

from __future__ import annotations

from pathlib import Path

import click

from bpfast.cli import options, output
from bpfast.cli.loading import load_model
from bpfast.cli.overwrite_check import check_output_path, open_output
from bpfast.text import escape_control_characters


@click.command(epilog="Example: bpfast export model.npz digits.onnx")
@options.model
@click.argument("out", type=options.FILE)
def export(model_path: Path, out: Path) -> None:
    """Write MODEL as OUT, a .mat, .onnx or .c file that takes raw features."""
    from bpfast.model.exports import c99, onnx, render_export

    check_output_path(out, [model_path])
    model = load_model(model_path)
    contents = render_export(model.encoding, model.ensemble, out)
    with open_output(out) as file:
        file.write(contents)
    output.print_stdout(f"Wrote {escape_control_characters(out)}.")
    if out.suffix.lower() == ".onnx":
        dtype = onnx.choose_input_dtype(model.encoding)
        output.print_fields({"takes": f"X, as {dtype}, with a row for each example"})
    if out.suffix.lower() == ".c":
        name = c99.make_function_name(out.stem)
        output.print_fields({"function": f"void {name}(const double *x, double *y)"})
    if model.schema is not None and model.schema.has_header and model.picture is None:
        output.print_fields({"inputs": ", ".join(model.schema.input_names)})
