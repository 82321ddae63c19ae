"""The models and the data that a command's arguments name."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from bpfast import progress
from bpfast.cli.options import READ_OPTION_NAMES, ReadSettings
from bpfast.cli.output import print_stderr
from bpfast.errors import AmbiguousInputError, InputError, format_option

if TYPE_CHECKING:
    from bpfast.datasets.dataset import Dataset
    from bpfast.diagnostics import Diagnostics
    from bpfast.distributed.partitions import Partitions
    from bpfast.io.options import ReadOptions
    from bpfast.model.model import Model
    from bpfast.preprocessing.preprocessor import Preprocessor

DIGITS_SOURCE = "the bundled digits"
MAX_CHOICES = 40
SINGLE_VALUE_OPTIONS = ("header", "decimal", "sheet", "encoding")


class DataDescription(NamedTuple):
    """The fields of a `Dataset` that a report shows, for all partitions together."""

    source: str
    label: object
    label_source: str | None
    diagnostics: Diagnostics

    @classmethod
    def from_dataset(cls, data: Dataset, requires_targets: bool) -> DataDescription:
        from bpfast.io.reading import create_no_targets_error

        if requires_targets and data.y is None:
            raise create_no_targets_error(data)
        return cls(data.source, data.label, data.label_source, data.diagnostics)

    def merge(self, other: DataDescription) -> DataDescription:
        return self._replace(diagnostics=self.diagnostics.merge(other.diagnostics))


def is_digits(path: Path | None) -> bool:
    return path is None or (str(path) == "digits" and not path.exists())


@contextmanager
def open_data(
    path: Path | None,
    settings: ReadSettings,
    preprocessor: Preprocessor | None = None,
    cluster: str | None = None,
    requires_targets: bool = True,
    prefers_test_set: bool = False,
) -> Iterator[tuple[Partitions[Dataset], DataDescription]]:
    """Read DATA, here or on a cluster, and print its notes.

    In a terminal the user is asked about an ambiguous file, and the reply is added to `settings`.
    """
    from bpfast.io.options import InputSpec, ReadOptions
    from bpfast.io.reading import open_files

    with ExitStack() as stack:
        while True:
            options = ReadOptions(
                **settings,
                expected=InputSpec.from_preprocessor(preprocessor),
                requires_targets=requires_targets,
                prefers_test_set=prefers_test_set,
            )
            if path is None or is_digits(path):
                partitions = _open_digits(options, cluster)
                break
            try:
                partitions = stack.enter_context(open_files(path, options, cluster))
                break
            except AmbiguousInputError as error:
                can_reread = str(path) != "-" and not path.is_fifo()
                if not (can_reread and sys.stdin.isatty() and sys.stderr.isatty()):
                    raise
                _prompt_for_option(error, settings)
        description = partitions.map_reduce(
            DataDescription.from_dataset, DataDescription.merge, requires_targets
        )
        for note in description.diagnostics.format_notes():
            print_stderr(note)
        if cluster is not None:
            description = description._replace(source=f"{path} on {cluster}")
        yield partitions, description


def _open_digits(options: ReadOptions, cluster: str | None) -> Partitions[Dataset]:
    from bpfast.datasets.dataset import Dataset
    from bpfast.distributed.partitions import LocalPartition
    from bpfast.io.digits import load_digits
    from bpfast.preprocessing.images import COURSE_IMAGE_SPEC

    options.reject_options(READ_OPTION_NAMES, f"{DIGITS_SOURCE}. It needs a DATA file")
    if cluster is not None:
        raise InputError("--cluster needs a DATA file")
    if (count := options.expected.feature_count) not in (None, COURSE_IMAGE_SPEC.size):
        raise InputError(
            f"the model takes {count} inputs, and {DIGITS_SOURCE} have {COURSE_IMAGE_SPEC.size}. "
            "Name its DATA file (for explain, with --train)"
        )
    return LocalPartition(Dataset(*load_digits(), DIGITS_SOURCE, picture=COURSE_IMAGE_SPEC))


def _prompt_for_option(error: AmbiguousInputError, settings: ReadSettings) -> None:
    values = list(error.choices)[:MAX_CHOICES]
    with progress.pause_progress():
        print_stderr(error.sentence[0].upper() + error.sentence[1:])
        for number, value in enumerate(values, 1):
            print_stderr(f"{number:4}  {error.choices[value]}")
        value = values[click.prompt("Which", type=click.IntRange(1, len(values)), err=True) - 1]
    print_stderr(f"Next time, give {format_option(error.option, value)}.")
    if error.option in SINGLE_VALUE_OPTIONS:
        settings[error.option] = value
    else:
        settings[error.option] = (*settings.get(error.option, ()), value)


def load_data(
    path: Path | None,
    settings: ReadSettings,
    preprocessor: Preprocessor | None = None,
    requires_targets: bool = True,
    prefers_test_set: bool = False,
) -> Dataset:
    """For the commands that need every example in this process."""
    with open_data(path, settings, preprocessor, None, requires_targets, prefers_test_set) as (
        partitions,
        _,
    ):
        return partitions.get_local()


def load_model(
    path: Path, data_path: Path | None = None, settings: ReadSettings | None = None
) -> Model:
    """Unrolled weights take their sizes from the data."""
    from bpfast.io.weights import UnknownShapeError, load

    try:
        return load(path)
    except UnknownShapeError:
        if is_digits(data_path):
            raise
    X, y = load_data(data_path, settings or {})
    return load(
        path, inputs=X.shape[1], outputs=y.shape[1] if y.ndim == 2 else len(set(y.tolist()))
    )


def load_model_and_data(
    model_path: Path, data_path: Path | None, settings: ReadSettings, prefers_test_set: bool = True
) -> tuple[Model, Dataset]:
    from bpfast.distributed.partitions import LocalPartition

    model = load_model(model_path, data_path, settings)
    data = load_data(data_path, settings, model.encoding, prefers_test_set=prefers_test_set)
    return align_model(model, model_path, LocalPartition(data)), data


def align_model(model: Model, path: Path, partitions: Partitions[Dataset]) -> Model:
    """Give the model the data's class labels, and refuse bare weights that were unrolled by row."""
    from bpfast.ensemble import Ensemble
    from bpfast.io.weights import create_row_major_error
    from bpfast.network import unroll_layers

    is_bare, model = model.encoding.classes_are_inferred, model.align_class_labels(partitions)
    if (
        is_bare
        and model.classes is not None
        and (by_column := model.evaluate(partitions)).score < 0.7
    ):
        layers = [
            Theta.ravel("F").reshape(Theta.shape) for Theta in model.network.layers(model.theta)
        ]
        by_row = replace(
            model, ensemble=Ensemble(model.network, (unroll_layers(layers),))
        ).evaluate(partitions)
        if by_row.loss < by_column.loss / 2 and by_row.score > max(by_column.score + 0.2, 0.7):
            raise create_row_major_error(path)
    return model


def find_example_index(data: Dataset, example: int) -> int:
    """Return the index in `data` of the file's example number `example`."""
    numbers = range(data.shape[0]) if data.positions is None else data.positions.tolist()
    if example in numbers:
        return numbers.index(example)
    if 0 <= example < numbers[-1]:
        raise InputError(f"example {example} of {data.source} has no label")
    raise InputError(f"{data.source} has examples 0 to {numbers[-1]}, and no example {example}")
