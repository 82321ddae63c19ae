"""The `importance` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from bpfast.cli import options, output
from bpfast.cli.loading import load_model, load_model_and_data
from bpfast.errors import InputError

if TYPE_CHECKING:
    from bpfast.model.model import Model


def load_importances(
    model_path: Path, data_path: Path | None, seed: int, read_settings: options.ReadSettings
) -> tuple[Model, dict[str, float]]:
    """Return the model and its importances on DATA, or else those stored during training."""
    from bpfast.model.importance import importance

    if data_path is None and not (model := load_model(model_path)).encoding.is_for_course_digits:
        if model.report is None or model.report.importances is None:
            raise InputError(
                f"{model_path} holds no importances. Give a DATA file to compute them on"
            )
        return model, dict(model.report.importances)
    model, data = load_model_and_data(model_path, data_path, read_settings)
    return model, importance(model, data, seed=seed)


@click.command(epilog="Example: bpfast importance model.npz test.csv")
@options.model
@options.data
@options.seed
@options.reading
@options.as_json
def importance(
    model_path: Path, data_path: Path | None, seed: int, as_json: bool, **read_settings: object
) -> None:
    """Rank the columns by permutation importance: the increase in MODEL's loss.

    DATA should not be the training data. Without DATA, it prints the importances that `train`
    computed on held-out examples.
    """
    _, importances = load_importances(model_path, data_path, seed, read_settings)
    if as_json:
        output.print_json({"importance": importances})
    else:
        output.print_table(
            ("column", "loss increase"),
            ((name, f"{value:.4g}") for name, value in importances.items()),
        )
