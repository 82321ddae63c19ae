"""Conversion of named arrays to a `Dataset`: selection of `X` and `y`, and their orientation."""

from __future__ import annotations

import math
import re

import numpy as np

from bpfast.arrays.labels import cast_integral_labels
from bpfast.arrays.samples import Matrix, is_sparse
from bpfast.arrays.targets import is_class_like
from bpfast.datasets.dataset import Dataset
from bpfast.diagnostics import Diagnostics
from bpfast.errors import AmbiguousInputError, InputError, format_option
from bpfast.io.arrays.formats import Variables
from bpfast.io.arrays.matlab import UNDECODED_TEXT
from bpfast.io.options import InputSpec, ReadOptions
from bpfast.preprocessing.images import ImageSpec
from bpfast.text import join_truncated

# Common names, without the split's prefix or suffix. MATLAB's toolbox uses p or x, and t.
X_NAME = re.compile(r"[xp]|data|features?|fea|.*inputs?|in|images?|img|meas")
Y_NAME = re.compile(r"[yt]|.*labels?|.*targets?|class(es)?|gnd|outputs?|out|species")
SPLIT_PATTERNS = {
    "train": r"train(ing)?|(?<=^[xy])tr$",
    "test": r"test(ing)?|(?<=^[xy])te$",
    "valid": r"val(id(ation)?)?",
}
TRANSPOSED_NOTE = "The inputs have an example in each column, so they were transposed."


def describe_variables(variables: Variables) -> str:
    descriptions = (
        f"{name} ({'x'.join(map(str, value.shape))})" for name, value in variables.items()
    )
    return join_truncated(descriptions) or "no numbers"


def _parse_variable_name(name: str) -> tuple[str, str]:
    """Return the split and the stem: ("train", "x") for both "X_train" and "train.X"."""
    *parents, field = (re.sub(r"[\W_]", "", part) for part in name.lower().split("."))
    for split, pattern in SPLIT_PATTERNS.items():
        if any(re.search(pattern, part) for part in (*parents, field)):
            return split, re.sub(rf"({pattern})(set)?", "", field) or "x"
    return "", field


def _resolve_variable_names(
    source: str, variables: Variables, requested: list[str | int]
) -> list[str]:
    """Return the variables that `requested` names, in full or by their last component."""
    names = []
    for name in (part for text in map(str, requested) for part in text.split(",")):
        matches = [
            variable for variable in variables if name in (variable, variable.rpartition(".")[2])
        ]
        if not matches:
            raise InputError(
                f"{source} has no variable {name!r}. It holds {describe_variables(variables)}"
            )
        names += matches
    return names


def select_variables(
    source: str, variables: Variables, options: ReadOptions
) -> tuple[str, list[str]]:
    """Return the name of `X` and the names of `y`.

    The list is empty if there are no labels. Several names mean one matrix of inputs per class.
    """
    arrays = {name: value for name, value in variables.items() if math.prod(value.shape) > 1}
    if len(arrays) == 1:
        return next(iter(arrays)), []
    ignored = _resolve_variable_names(source, variables, [*options.ignore])
    targets = _resolve_variable_names(source, arrays, [*options.target])
    parsed = {name: _parse_variable_name(name) for name in arrays if name not in ignored}
    if options.prefers_test_set:
        order = ("test", "valid", "", "train")
    else:
        order = ("", "train", "test", "valid")
    groups = [[name for name in parsed if parsed[name][0] == split] for split in order]
    groups = [[n for n in names if arrays[n].dtype.kind in "biufU"] for names in groups]
    for names in groups:
        labels = [n for n in names if (n in targets if targets else Y_NAME.fullmatch(parsed[n][1]))]
        inputs = [n for n in names if n not in labels and X_NAME.fullmatch(parsed[n][1])]
        if not labels and len(targets) == 1 and not options.prefers_test_set:
            labels = targets
        if len(inputs) == 1 and (
            len(labels) == 1 or (not labels and not _requires_labels(options))
        ):
            return inputs[0], labels

    # The names are inconclusive, so use the shapes.
    names = next((names for names in groups if len(names) > 1), list(parsed))
    numeric = [name for name in names if arrays[name].dtype.kind != "U" and name not in targets]
    if len(targets) > 1 and not numeric:
        return targets[0], targets
    if not numeric or all(name.lower().startswith("theta") for name in names):
        raise InputError(
            f"{source} needs inputs X and as many labels y. "
            f"It holds {describe_variables(variables)}"
        )
    named_inputs = [name for name in numeric if X_NAME.fullmatch(parsed[name][1])]
    inputs = named_inputs or numeric
    largest = max(inputs, key=lambda name: math.prod(arrays[name].shape))
    outer_lengths = arrays[largest].shape[0], arrays[largest].shape[-1]
    matching = [
        name for name in names if name != largest and max(arrays[name].shape) in outer_lengths
    ]
    labels = [name for name in names if name in targets] or targets
    labels = labels or [n for n in matching if Y_NAME.fullmatch(parsed[n][1])] or matching
    if len(labels) == 1:
        is_vector = max(arrays[labels[0]].shape) == math.prod(arrays[labels[0]].shape)
        is_smaller = math.prod(arrays[labels[0]].shape) < math.prod(arrays[largest].shape)
        if (
            targets
            or named_inputs
            or Y_NAME.fullmatch(parsed[labels[0]][1])
            or (is_vector and is_smaller)
        ):
            return largest, labels
    if not (labels or _requires_labels(options)) or options.target_file:
        return largest, []
    choices = {name: f"{name} holds the labels" for name in (*labels, *names)}
    if len({arrays[name].shape[1:] for name in names}) == 1 and arrays[largest].ndim > 1:
        choices = {",".join(names): "each holds the examples of one class"} | choices
    reason = f"{source} holds {describe_variables(arrays)}, and no name identifies the target"
    raise AmbiguousInputError(reason, "target", choices)


def _requires_labels(options: ReadOptions) -> bool:
    return options.target_file is None and options.expected.feature_count is None


def _reject_undecoded_labels(source: str, variables: Variables, options: ReadOptions) -> None:
    """Raise if the labels are in a MATLAB object, so that no other data becomes the target."""
    if not options.requires_targets or options.target_file is not None:
        return
    undecoded = [name for name, value in variables.items() if value is UNDECODED_TEXT]
    arrays = [name for name, value in variables.items() if math.prod(value.shape) > 1]
    if options.target:
        targets = {part for text in map(str, options.target) for part in text.split(",")}
        candidates = [name for name in undecoded if {name, name.rpartition(".")[2]} & targets]
    elif options.expected.schema is not None:  # The model identifies its target column.
        return
    elif len(arrays) == 1:
        candidates = [name for name in undecoded if _is_label_name(name)] or undecoded
    elif any(map(_is_label_name, arrays)):
        return
    else:
        candidates = [n for n in undecoded if _is_label_name(n) and n not in options.ignore]
    if not candidates:
        return
    name = candidates[0]
    message = (
        f"{source}: the variable {name!r} is a MATLAB string or categorical object, which cannot "
        f"be decoded. If it holds the labels, run {name} = cellstr({name}) in MATLAB and save again"
    )
    if len(arrays) == 1 and not options.target:
        option = format_option("target", "last")
        message += f". If the labels are the last column of {arrays[0]!r}, give {option}"
    raise InputError(message)


def _is_label_name(name: str) -> bool:
    return Y_NAME.fullmatch(_parse_variable_name(name)[1]) is not None


def build_dataset(source: str, variables: Variables, options: ReadOptions) -> Dataset:
    """Return `X` and `y` in their stored orientation. Unused variables go in the diagnostics."""
    _reject_undecoded_labels(source, variables, options)
    x_name, y_names = select_variables(source, variables, options)
    data = Dataset(variables[x_name], None, source)
    if len(y_names) > 1:
        classes = [variables[name] for name in y_names]
        data.X, data.y = np.concatenate(classes), np.repeat(y_names, list(map(len, classes)))
        data.label, data.label_source = [*y_names], "the variables' names"
    elif y_names:
        data.y, data.label = to_label_array(variables[y_names[0]]), y_names[0]
        data.label_source = f"variable {data.label!r}"
    unused = [repr(name) for name in variables if name not in (x_name, *y_names)]
    data.diagnostics.add("Left out the variable{s} {all}.", unused, len(unused))
    if data.X.dtype.kind not in "biuf":
        raise InputError(f"{source} holds {data.X.dtype} where the inputs should be real numbers")
    return data


def to_label_array(y: Matrix) -> np.ndarray:
    y = np.asarray(y.toarray() if is_sparse(y) else y)
    return cast_integral_labels(y.ravel()) if y.size == max(y.shape) else y


def orient_matrix(
    source: str, matrix: np.ndarray, options: ReadOptions, diagnostics: Diagnostics
) -> np.ndarray:
    """Return a matrix that holds both inputs and labels, with one example per row."""
    (row_count, column_count), schema = matrix.shape, options.expected.schema
    if schema is not None:
        is_transposed = column_count != len(schema.order) == row_count
    elif (
        column_count <= row_count
        or options.target
        or options.expected.feature_count is not None
        or (
            any(is_class_like(matrix[:, end]) and np.ptp(matrix[:, end]) for end in (0, -1))
            and row_count > 9
        )
    ):
        is_transposed = False
    elif not (is_transposed := any(is_class_like(matrix[end]) for end in (0, -1))):
        reason = (
            f"{source} is {row_count}x{column_count}. "
            "If each column is an example, save it transposed"
        )
        raise AmbiguousInputError(
            reason, "target", {"last": "each row is an example, with its label last"}
        )
    diagnostics.add(TRANSPOSED_NOTE, count=int(is_transposed))
    return matrix.T if is_transposed else matrix


def orient_dataset(data: Dataset, feature_count: int | None) -> Dataset:
    """Reshape `data` in place to one example per row. `feature_count` is the model's, if any."""
    X, y = data
    row_count = None
    if y is not None:  # If both axes match, as in 2x60 and 2x60, the longer one indexes examples.
        common_lengths = [n for n in y.shape if n in (X.shape[0], X.shape[-1])]
        row_count = max(common_lengths, default=len(y))
    if X.ndim > 2:
        if (
            row_count is not None and X.shape[0] != row_count == X.shape[-1]
        ):  # MATLAB stacks images last.
            X = np.moveaxis(X, -1, 0)
        if X.ndim == 4 and X.shape[1] in (1, 3) and X.shape[3] not in (1, 3):
            X = np.moveaxis(X, 1, -1)
        if X.ndim == 3 or (X.ndim == 4 and X.shape[3] in (1, 3)):
            data.picture = ImageSpec(X.shape[1], X.shape[2], "C", X.shape[3] if X.ndim == 4 else 1)
        X = X.reshape(len(X), -1)
    elif X.ndim == 1:
        X = (
            X.reshape(1, -1)
            if feature_count == len(X) and row_count in (None, 1)
            else X.reshape(-1, 1)
        )
    elif X.shape[0] != row_count == X.shape[1] or (
        row_count is None and X.shape[1] != feature_count == X.shape[0]
    ):
        X = X.T
        data.diagnostics.add(TRANSPOSED_NOTE)
    if y is not None and y.ndim == 2 and len(y) != X.shape[0] == y.shape[1]:
        y = y.T
    if y is not None and len(y) != X.shape[0]:
        raise InputError(
            f"{data.source} has {X.shape[0]:,} examples, but there are {len(y):,} labels"
        )
    data.X, data.y = X, y
    return data


def align_libsvm_indices(data: Dataset, expected: InputSpec) -> None:
    """Set the index base and the feature count of LIBSVM data, in place.

    LIBSVM indices start at 1 and scikit-learn's at 0. The format does not store the feature count.
    """
    assert is_sparse(data.X)
    has_zero = bool((data.X.indices == 0).any())
    data.first_index = int(not has_zero) if expected.first_index is None else expected.first_index
    if has_zero and data.first_index:
        raise InputError(f"{data.source} counts its indices from 0, and the training data from 1")
    data.X = data.X[:, data.first_index :]
    if expected.feature_count is not None:
        note = "Left out {n} value{s} at indices that the model was not trained on."
        data.diagnostics.add(note, count=int((data.X.indices >= expected.feature_count).sum()))
        data.X.resize((data.X.shape[0], expected.feature_count))
