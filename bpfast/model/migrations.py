"""Conversion of everything that a released version stored: model files and pickles.

A pickle names each class by its module path. Importing this module registers a stub for each
removed module, so that the old objects unpickle as plain records, which are then converted.
"""

from __future__ import annotations

import math
import sys
from dataclasses import astuple
from types import ModuleType, SimpleNamespace

import numpy as np

from bpfast.network import Network

FORMAT = 3


def migrate_fields(fields: dict) -> dict:
    """Convert the fields of a model file of any earlier format to `FORMAT`, in place."""
    if fields["format"] == 1:
        _migrate_format_1(fields)
    if fields["format"] <= 2:
        _migrate_format_2(fields)
    return fields | {"format": FORMAT}


def _migrate_format_1(fields: dict) -> None:
    for key in "first_index", "input_bounds", "input_sources", "input_ranges", "assessment":
        fields[key] = None
    fields["width"] = fields["sizes"][0]
    if run := fields["run"]:
        run["unit"] = "epoch" if run["optimizer"] in ("adam", "sgd") else "iteration"
        run["recipe"] = None
    if schema := fields["schema"]:
        schema |= {"missing": [], "numeric_targets": []}
        for column in schema["inputs"]:
            # Format 1 recorded a column's mean, but neither its range nor its decimal mark.
            low, high = sorted([0.0, 2 * column["fill"]])
            unit = "%" if column.pop("percent") else ""
            column |= {"unit": unit, "decimal": None, "low": low, "high": high}


def _migrate_format_2(fields: dict) -> None:
    fields["custom_loss"] = False
    if picture := fields["picture"]:
        picture["file_white"] = None
    if schema := fields["schema"]:
        for column in *schema["inputs"], *schema["numeric_targets"]:
            column["placeholders"] = []
    if report := fields["assessment"]:
        variance = report.pop("disagreement")
        report["member_std"] = None if variance is None else np.sqrt(variance).tolist()


class PickledTuple(tuple):
    """Stands for a `NamedTuple`, which pickles its values in order and without names."""

    def __new__(cls, *values: object) -> PickledTuple:
        return super().__new__(cls, values)


class PickledObject(SimpleNamespace):
    """Stands for a class that pickles its attributes."""


_REMOVED_CLASSES: dict[str, dict[str, type]] = {
    # Version 0.1.0
    "bpfast.examples": {"Scaling": PickledTuple},
    "bpfast.pictures": {"Picture": PickledTuple},
    "bpfast.targets": {"Targets": PickledObject, "Form": str},
    "bpfast.tables.schema": {"Schema": PickledTuple, "Column": PickledTuple},
    "bpfast.kernels.tiled.job": {"Rule": int},
    "bpfast.optimizers.stochastic": {"Momentum": PickledObject},
    "bpfast.sklearn.base": {"Memory": PickledObject},
    # Version 0.2.0
    "bpfast.inputs": {},
    "bpfast.inputs.columns": {},
    "bpfast.inputs.columns.schema": {"Schema": PickledTuple, "Column": PickledTuple},
    "bpfast.inputs.encoding": {"Encoding": PickledObject},
    "bpfast.inputs.examples": {"Scaling": PickledTuple, "Bounds": PickledTuple},
    "bpfast.inputs.pixels": {"Picture": PickledTuple},
    "bpfast.inputs.ranges": {"Reach": PickledObject},
    "bpfast.inputs.targets": {"Targets": PickledObject, "Form": str},
    "bpfast.model.assessment": {"Assessment": PickledTuple},
    "bpfast.model.record": {"Run": PickledTuple},
}
for _path, _classes in _REMOVED_CLASSES.items():
    vars(sys.modules.setdefault(_path, ModuleType(_path))).update(_classes)

# The field names of each pickled tuple, in order. Version 0.1.0 has a prefix of most of them.
_RUN_KEYS = (
    "optimizer kernel iterations evaluations seconds stop lambda_score validation_loss "
    "validation_score unit recipe"
)
_PICTURE_KEYS = "height width order channels blank white extent from_files"
_SCHEMA_KEYS = "inputs targets order named missing numeric_targets"
_COLUMN_KEYS = {
    1: "name fill categories known percent",
    2: "name fill categories known unit decimal low high",
}
_ASSESSMENT_KEYS = "held_out scores errors disagreement importances"


def migrate_pickled_model(state: dict) -> dict:
    """Convert the state of a pickled `Model` of any version to the fields of a model file."""
    if "format" in state:
        return migrate_fields(state)
    if "encoding" in state:
        encoding = vars(state["encoding"])
        fields = _convert_pickled_model(2, state | encoding, state["member"], state["members"])
        fields |= {
            "width": encoding["width"],
            "first_index": encoding["first_index"],
            "input_sources": encoding["sources"],
            "input_bounds": encoding["bounds"],
            "input_ranges": encoding["ranges"],
            "assessment": _convert_tuple(state["assessment"], _ASSESSMENT_KEYS),
        }
        if assessment := fields["assessment"]:
            assessment["held_out"] = dict(vars(assessment["held_out"]))
    else:
        fields = _convert_pickled_model(1, state, state["network"], [state["theta"]])
    return migrate_fields(fields)


def _convert_pickled_model(
    file_format: int, state: dict, network: Network, thetas: list[np.ndarray]
) -> dict:
    """Return the fields that formats 1 and 2 share."""
    if schema := _convert_tuple(state["schema"], _SCHEMA_KEYS):
        for key in schema.keys() & {"inputs", "numeric_targets"}:
            schema[key] = [_convert_tuple(each, _COLUMN_KEYS[file_format]) for each in schema[key]]
    return {
        "format": file_format,
        "sizes": network.sizes,
        "activation": network.activation.name.lower(),
        "output_activation": network.output_activation.name.lower(),
        "theta": np.concatenate(thetas),
        "lambda": state["lam"],
        "form": state["targets"].form,
        "classes": state["targets"].classes,
        "target_scaling": state["targets"].scaling,
        "input_scaling": state["scaling"],
        "picture": _convert_tuple(state["picture"], _PICTURE_KEYS),
        "schema": schema,
        "bare": state["bare"],
        "history": state["history"],
        "validation_history": state["validation_history"],
        "run": _convert_tuple(state["run"], _RUN_KEYS),
    }


def _convert_tuple(values: tuple | None, keys: str) -> dict | None:
    return None if values is None else dict(zip(keys.split(), values, strict=False))


def migrate_pickled_mlp(state: dict) -> dict:
    """Convert the state of a pickled MLP estimator. Version 0.1.0 stored objects in `_memory`."""
    memory = state.get("_memory")
    if not isinstance(memory, PickledObject):
        return state
    if (momentum := memory.momentum) is None:
        return state | {"_memory": {"seed": memory.seed, "kind": None}}
    optimizer_state = {
        "seed": memory.seed,
        "kind": ("adam", "sgd", "nesterov")[momentum.rule],
        "point": memory.last,
        "moments": momentum.moments,
        "counts": [math.nan, 0, momentum.updates, momentum.seen, momentum.cuts],
        "generator": momentum.generator.bit_generator.state,
        "watched": "score" if memory.early_stopping else None,
        "plateau": astuple(memory.plateau),
        "shown": memory.shown,
    }
    return state | {"_memory": optimizer_state}
