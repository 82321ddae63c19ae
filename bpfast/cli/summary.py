"""The reports that `train`, `tune` and `evaluate` print."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from bpfast.cli import output
from bpfast.text import format_count, join_truncated

if TYPE_CHECKING:
    from bpfast.cli.loading import DataDescription
    from bpfast.model.evaluation import Evaluation
    from bpfast.model.model import Model
    from bpfast.model.validation_report import ValidationReport
    from bpfast.preprocessing.preprocessor import Preprocessor
    from bpfast.training.config import TrainingConfig
    from bpfast.training.training_data import TrainingData

MAX_LISTED_COLUMNS = 5
MIN_USEFUL_AUC = 0.65


def print_training_data(
    description: DataDescription, as_json: bool, data: TrainingData, config: TrainingConfig | None
) -> None:
    """`config` is None if model selection will choose it."""
    if as_json:
        return
    preprocessor, targets = data.preprocessor, data.preprocessor.targets
    task = f"{targets.task}, {format_count(targets.output_count, 'output')}"
    if targets.classes is not None:
        class_names = join_truncated(targets.classes.tolist(), 12)
        task = f"classify, {targets.output_count} classes: {class_names}"
    sizes = (
        format_count(data.training_set.row_count, "example"),
        format_count(preprocessor.width, "input"),
    )
    output.print_fields(
        {
            "data": f"{description.source}: {', '.join(sizes)}",
            "label": description.label_source,
            "task": task,
        }
    )
    if config is not None:
        network = config.create_network(preprocessor)
        activations = (
            f"{config.activation.name} units, {config.output_activation.name} outputs".lower()
        )
        output.print_fields(
            {
                "scaling": _describe_scaling(preprocessor),
                "network": f"{network}, {activations}, {data.training_set.dtype}",
                "kernel": config.kernel,
                "optimizer": config.optimizer.name,
            }
        )


def _describe_scaling(preprocessor: Preprocessor) -> str:
    spec, scaling = preprocessor.image_spec, preprocessor.scaling
    if spec is not None and (scaling is None or not scaling.shift.any()):
        factor = "1" if scaling is None else f"1/{1 / scaling.factor[0]:g}"
        text = f"{spec.width}x{spec.height} pixels, times {factor}"
    else:
        text = "none" if scaling is None else "each input standardised"
    return text if preprocessor.targets.scaling is None else f"{text}; the targets scaled too"


def print_report(model: Model, training_metrics: Evaluation, path: Path) -> None:
    from bpfast.optimizers.stopping import StopReason

    run, time_text = model.run, ""
    assert run is not None
    if model.report is not None:
        print_held_out_report(model, model.report)
    elif run.recipe:
        output.print_fields(
            {"held out": "nothing, as the examples are too few. It may do far worse on new ones"}
        )
    if run.recipe is None:
        stop_reason = StopReason(run.stop).description
        output.print_fields(
            {
                "lambda": f"{model.lam:g}" if run.lambda_score is None else f"{model.lam:g} (auto)",
                "stopped": f"after {format_count(run.iterations, run.unit)}: {stop_reason}",
                "cost": f"{training_metrics.cost:.6f}",
            }
        )
        time_text = f", {format_count(run.evaluations, 'evaluation')}"
    output.print_fields({"configuration": run.recipe})
    print_scores(training_metrics, "training ")
    if (score := run.validation_score) is not None:
        text = f"R² {score:.4f}" if model.targets.is_regression else f"accuracy {score:.2%}"
        output.print_fields({"validation": f"loss {run.validation_loss:.6f}, {text}"})
    output.print_fields({"time": f"{run.seconds:.2f} s{time_text}", "model": path})


def print_scores(result: Evaluation, prefix: str = "") -> None:
    if result.accuracy is None:
        output.print_fields(
            {f"{prefix}RMSE": f"{result.rmse:.6g}", f"{prefix}R2": f"{result.r2:.4f}"}
        )
    else:
        output.print_fields({f"{prefix}accuracy": f"{result.accuracy:.2%}"})


def print_held_out_report(model: Model, report: ValidationReport) -> None:
    result, is_regression = report.held_out, model.targets.is_regression
    name, style = ("R2", ".4f") if is_regression else ("accuracy", ".2%")
    score = f"{result.score:{style}}"
    if report.score_std is not None:
        score += f" ± {report.score_std:{style}} over {len(report.fold_scores)} folds,"
    baseline = f"always predicting {_describe_baseline(model, result)}"
    fields = {
        f"held-out {name}": f"{score} on {format_count(result.examples, 'example')}",
        "baseline": f"{result.baseline:{style}} by {baseline}",
    }
    if not report.beats_baseline:
        fields["warning"] = f"this model is no better than {baseline}"
        if (result.auc or 0) > MIN_USEFUL_AUC:
            fields["warning"] += ". Its probabilities still rank the examples"
    if is_regression:
        fields["held-out RMSE"] = f"{result.rmse:.4g}, and MAE {result.mae:.4g}"
    elif result.auc is not None:
        fields["held-out AUC"] = f"{result.auc:.4f}, and F1 {result.f1:.4f}"
    output.print_fields(fields)
    if report.importances and report.beats_baseline:
        output.print_fields({"importance": _format_importances(report.importances)})


def _describe_baseline(model: Model, result: Evaluation) -> str:
    if result.by_class is None:
        return "the mean"
    if not model.targets.is_single_label:
        return "the commonest labels"
    return repr(model.encoding.output_labels[result.by_class[:, 0].argmax()])


def _format_importances(importances: Mapping[str, float]) -> str | None:
    total = sum(increase for increase in importances.values() if increase > 0)
    largest = list(importances.items())[:MAX_LISTED_COLUMNS]
    texts = [
        f"{name} {increase / total:.0%}" for name, increase in largest if increase > total / 100
    ]
    return ", ".join(texts) or None


def _serialize_main_metrics(result: Evaluation) -> dict:
    names = ("rmse", "r2") if result.accuracy is None else ("accuracy",)
    return {name: getattr(result, name) for name in ("cost", "loss", *names, "examples")}


def serialize_evaluation(model: Model, result: Evaluation, lam: float) -> dict:
    """Return all of `result`, with the keys of `--json`."""
    names = ("mae",) if result.accuracy is None else ("auc", "f1", "log_loss", "brier")
    fields = _serialize_main_metrics(result) | {
        name: getattr(result, name) for name in (*names, "baseline")
    }
    if by_output := result.by_output:
        rows = zip(model.encoding.output_names, *by_output.values(), strict=True)
        fields["by_output"] = [dict(zip(("output", *by_output), row, strict=True)) for row in rows]
    return fields | {
        "lambda": lam,
        "classes": _serialize_class_counts(model, result),
        "unseen": result.unseen,
    }


def _serialize_class_counts(model: Model, result: Evaluation) -> list[dict]:
    if result.by_class is None:
        return []
    pairs = zip(model.encoding.output_labels, result.by_class.astype(int).tolist(), strict=True)
    rows = [
        {"class": label, "examples": true, "predicted": predicted, "right": both}
        for label, (true, predicted, both) in pairs
    ]
    return rows if model.classes is None else sorted(rows, key=lambda row: row["class"])


def print_json_report(
    model: Model, training_metrics: Evaluation, description: DataDescription, path: Path
) -> None:
    run, report = model.run, model.report
    assert run is not None
    run_keys = "kernel", "optimizer", "iterations", "evaluations", "seconds", "stop", "recipe"
    fields = _serialize_main_metrics(training_metrics) | {
        key: getattr(run, key) for key in run_keys
    }
    fields |= {"lambda": model.lam, "lambda_score": run.lambda_score, "task": model.targets.task}
    fields |= {"classes": model.classes, "sizes": model.network.sizes, "held_out": None}
    if run.validation_loss is not None:
        name = "r2" if model.targets.is_regression else "accuracy"
        fields["validation"] = {"loss": run.validation_loss, name: run.validation_score}
    if report is not None:
        fields["importance"] = None if report.importances is None else dict(report.importances)
        fields["held_out"] = serialize_evaluation(model, report.held_out, model.lam) | {
            "spread": report.score_std,
            "folds": report.fold_scores,
            "beats_baseline": report.beats_baseline,
        }
    notes = description.diagnostics.format_notes()
    output.print_json(fields | {"model": path, "label": description.label, "notes": notes})
