"""The parts of a model as plain values and arrays. docs/model-format.md describes each key.

Keys are spelled out here, so that renaming an attribute cannot change the file format.
"""

from __future__ import annotations

import operator
from typing import NoReturn, TypeVar

import numpy as np

from bpfast.arrays.samples import FLOAT_DTYPES, Bounds, Scaling
from bpfast.arrays.targets import TargetEncoder, TargetType
from bpfast.ensemble import Ensemble
from bpfast.errors import InputError
from bpfast.model.evaluation import Evaluation
from bpfast.model.training_summary import TrainingSummary
from bpfast.model.validation_report import ValidationReport
from bpfast.network import Network
from bpfast.preprocessing.images import ImageSpec
from bpfast.preprocessing.preprocessor import Preprocessor
from bpfast.preprocessing.schema import Schema

Pair = TypeVar("Pair", Scaling, Bounds)

# The keys of the objects whose attributes are public, and so have the names of their keys.
IMAGE_KEYS = (
    "height",
    "width",
    "order",
    "channels",
    "blank",
    "white",
    "extent",
    "from_files",
    "file_white",
)
SUMMARY_KEYS = (
    *("optimizer", "kernel", "iterations", "evaluations", "seconds", "stop", "lambda_score"),
    *("validation_loss", "validation_score", "unit", "recipe"),
)
EVALUATION_KEYS = (
    *("cost", "loss", "examples", "accuracy", "rmse", "r2", "by_class", "unseen", "auc", "f1"),
    *("log_loss", "brier", "mae", "by_output", "baseline"),
)


def require_loss_function(z: np.ndarray, y: np.ndarray) -> NoReturn:
    """Stands in for a custom loss, which a file cannot hold because loading never runs code."""
    raise InputError(
        "this model was trained with a custom loss, which is not saved. In Python, give it again "
        "as loss=, such as with bpfast.load(path, loss=function)"
    )


def serialize_ensemble(ensemble: Ensemble) -> dict:
    return {
        "sizes": ensemble.member.sizes,
        "activation": ensemble.member.activation.name.lower(),
        "output_activation": ensemble.member.output_activation.name.lower(),
        "theta": np.concatenate(ensemble.thetas),
    }


def deserialize_ensemble(fields: dict) -> Ensemble:
    network = Network(fields["sizes"], fields["activation"], fields["output_activation"])
    theta = fields["theta"]
    if not (theta.size and np.isfinite(theta).all()):
        raise ValueError("theta is empty or not finite")
    dtype = theta.dtype if theta.dtype in FLOAT_DTYPES else np.float64
    return Ensemble(network, tuple(theta.reshape(-1, network.weight_count).astype(dtype)))


def serialize_preprocessor(preprocessor: Preprocessor) -> dict:
    targets = preprocessor.targets
    return {
        "width": preprocessor.width,
        "form": targets.target_type.value,
        "classes": targets.classes,
        "input_scaling": _serialize_pair(preprocessor.scaling),
        "input_bounds": _serialize_pair(preprocessor.bounds),
        "input_ranges": _serialize_pair(preprocessor.feature_ranges),
        "input_sources": preprocessor.feature_indices,
        "target_scaling": _serialize_pair(targets.scaling),
        "picture": _get_attributes(preprocessor.image_spec, IMAGE_KEYS),
        "schema": preprocessor.schema and preprocessor.schema.to_dict(),
        "first_index": preprocessor.first_index,
        "bare": preprocessor.classes_are_inferred,
        "custom_loss": preprocessor.loss_function is not None,
    }


def deserialize_preprocessor(fields: dict, network: Network) -> Preprocessor:
    input_count, output_count = network.sizes[0], network.sizes[-1]
    width, indices = operator.index(fields["width"]), fields["input_sources"]
    target_scaling = _deserialize_pair(Scaling, fields["target_scaling"], output_count)
    preprocessor = Preprocessor(
        width=width,
        targets=TargetEncoder(
            TargetType(fields["form"]), output_count, fields["classes"], target_scaling
        ),
        schema=fields["schema"] and Schema.from_dict(fields["schema"]),
        image_spec=fields["picture"]
        and ImageSpec(**{key: fields["picture"][key] for key in IMAGE_KEYS}),
        first_index=fields["first_index"],
        scaling=_deserialize_pair(Scaling, fields["input_scaling"], input_count),
        bounds=_deserialize_pair(Bounds, fields["input_bounds"], input_count),
        feature_indices=None
        if indices is None
        else np.array(indices, np.int64).reshape(input_count),
        feature_ranges=_deserialize_pair(Bounds, fields["input_ranges"], width),
        classes_are_inferred=fields["bare"],
        loss_function=require_loss_function if fields["custom_loss"] else None,
    )
    _validate_preprocessor(preprocessor, input_count)
    return preprocessor


def _validate_preprocessor(preprocessor: Preprocessor, input_count: int) -> None:
    """Compiled code trusts these sizes, and would read out of bounds."""
    width, indices, targets = preprocessor.width, preprocessor.feature_indices, preprocessor.targets
    if indices is None and width != input_count:
        raise ValueError(f"width={width} does not match sizes[0]={input_count}")
    if indices is not None and not 0 <= indices.min() <= indices.max() < width:
        raise ValueError(f"input_sources has an index outside width={width}")
    if preprocessor.scaling is None and not preprocessor.is_affine:
        raise ValueError("input_sources and input_bounds require input_scaling")
    if indices is not None and preprocessor.bounds is None:
        raise ValueError("input_sources requires input_bounds")
    has_classes = targets.target_type is TargetType.MULTICLASS
    if (shape := np.asarray(targets.classes).shape) != (
        (targets.output_count,) if has_classes else ()
    ):
        raise ValueError(f"classes of shape {shape} do not match sizes[-1]={targets.output_count}")
    if preprocessor.image_spec and preprocessor.image_spec.size != width:
        raise ValueError(f"picture has {preprocessor.image_spec.size} pixels, but width={width}")
    if preprocessor.schema and preprocessor.schema.width != width:
        raise ValueError(f"schema.width={preprocessor.schema.width} does not match width={width}")


def serialize_summary(summary: TrainingSummary | None) -> dict | None:
    return _get_attributes(summary, SUMMARY_KEYS)


def deserialize_summary(fields: dict | None) -> TrainingSummary | None:
    return None if fields is None else TrainingSummary(**{key: fields[key] for key in SUMMARY_KEYS})


def serialize_report(report: ValidationReport | None) -> dict | None:
    if report is None:
        return None
    held_out = {key: getattr(report.held_out, key) for key in EVALUATION_KEYS}
    return {
        "held_out": held_out | {"by_class": _to_list(report.held_out.by_class)},
        "scores": report.fold_scores,
        "errors": _to_list(report.error_quantiles),
        "member_std": _to_list(report.member_std),
        "importances": None if report.importances is None else dict(report.importances),
    }


def deserialize_report(fields: dict | None) -> ValidationReport | None:
    if fields is None:
        return None
    held_out = {key: fields["held_out"][key] for key in EVALUATION_KEYS}
    held_out |= {"by_class": _to_array(held_out["by_class"]), "unseen": tuple(held_out["unseen"])}
    return ValidationReport(
        held_out=Evaluation(**held_out),
        fold_scores=fields["scores"],
        error_quantiles=_to_array(fields["errors"]),
        member_std=_to_array(fields["member_std"]),
        importances=fields["importances"],
    )


def _get_attributes(value: object, keys: tuple[str, ...]) -> dict | None:
    """Return the attributes `keys` of `value` as a dict, or None if `value` is None."""
    return None if value is None else {key: getattr(value, key) for key in keys}


def _serialize_pair(pair: Scaling | Bounds | None) -> np.ndarray | None:
    return None if pair is None else np.array(pair)


def _deserialize_pair(kind: type[Pair], array: np.ndarray | None, length: int) -> Pair | None:
    return None if array is None else kind(*np.array(array, np.float64).reshape(2, length))


def _to_list(array: np.ndarray | None) -> list | None:
    return None if array is None else array.tolist()


def _to_array(values: list | None) -> np.ndarray | None:
    return None if values is None else np.array(values, float)
