"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

import click

from bpfast.kernels import KERNEL_NAMES as KERNELS
from bpfast.optimizers import OPTIMIZERS
from bpfast.optimizers.minibatch_settings import SCHEDULES, MinibatchSettings
from bpfast.training import options as defaults

Decorator = Callable[[Callable], Callable]
ReadSettings = dict  # The keywords of `ReadOptions`, as the command line gave them.
FILE = click.Path(path_type=Path, readable=False)


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Combine `decorators` into one, keeping their order in `--help`."""

    def decorate(command: Callable) -> Callable:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def create_choice(*names: str) -> click.Choice:
    return click.Choice(names, case_sensitive=False)


def format_numbers(values: Iterable[float]) -> str:
    return ",".join(f"{value:g}" for value in values)


def parse_lambda(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a number") from None
    if not 0 <= value < float("inf"):
        raise click.BadParameter(f"λ must be a finite number, 0 or more, not {text}")
    return value


def parse_sizes(text: str) -> tuple[int, ...]:
    if text.strip().lower() in ("", "0", "none"):
        return ()
    sizes = text.replace(",", " ").split()
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise click.BadParameter(f"{text!r} is not a list of sizes, such as 25 or 64,32")
    return tuple(map(int, sizes))


def create_parser_callback(parse: Callable[[str], object]) -> Callable:
    """Return a Click callback that applies `parse` to each value of an option."""

    def callback(
        _: click.Context, __: click.Parameter, value: str | tuple[str, ...] | None
    ) -> object:
        if isinstance(value, tuple):
            return tuple(map(parse, value))
        return None if value is None else parse(value)

    return callback


model = click.argument("model_path", metavar="MODEL", type=FILE)
data = click.argument("data_path", metavar="[DATA]", type=FILE, required=False)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
threads = click.option(
    "--threads", type=click.IntRange(1), help="The number of threads.  [default: all]"
)
seed = click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    help="The random seed.  [default: 0]",
)
task = click.option(
    "--task",
    type=create_choice(*defaults.TASKS),
    default="auto",
    help="Classification or regression. With auto, text, booleans and a few repeated "
    "integers are classes.",
)
given_lambda = click.option(
    "--lambda",
    "lam",
    metavar="NUMBER",
    callback=create_parser_callback(parse_lambda),
    help="λ, the strength of the L2 regularisation in the cost.  "
    "[default: the model's, or 1 for a file of Theta matrices]",
)
cluster = click.option(
    "--cluster", metavar="ADDRESS", help="Run on the Dask scheduler at this address."
)
reading = combine_decorators(
    click.option(
        "--target",
        metavar="COLUMN",
        multiple=True,
        help="The target column: a name, first, last or an index. "
        "Repeatable, or a list such as a,b.  [default: detected]",
    ),
    click.option("--target-file", type=FILE, help="A separate file that holds the labels."),
    click.option(
        "--ignore",
        metavar="COLUMN",
        multiple=True,
        help="A column to exclude. Repeatable, or a list such as a,b.",
    ),
    click.option(
        "--keep",
        metavar="COLUMN",
        multiple=True,
        help="A column to use as an input although it would be dropped, such as an ID.",
    ),
    click.option(
        "--header/--no-header",
        default=None,
        help="Whether the first row is a header.  [default: detected]",
    ),
    click.option(
        "--missing",
        metavar="VALUE",
        multiple=True,
        help="A value that means missing, such as -999. Repeatable; stored in the model.",
    ),
    click.option(
        "--decimal",
        type=create_choice(".", ","),
        help="The decimal mark, where a file is ambiguous.",
    ),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook.  [default: detected]"),
    click.option(
        "--encoding",
        metavar="NAME",
        help="A text file's encoding, such as cp1251.  [default: detected]",
    ),
)
READ_OPTION_NAMES = (
    "target",
    "target_file",
    "ignore",
    "keep",
    "header",
    "missing",
    "decimal",
    "sheet",
    "encoding",
)

_DEFAULT_LEARNING_RATES = ", ".join(
    f"{settings['learning_rate']} for {name}"
    for name, (_, settings) in OPTIMIZERS.items()
    if "learning_rate" in settings
)
fitting = combine_decorators(
    click.option(
        "--iters",
        type=click.IntRange(1),
        help="The number of iterations; for adam and sgd, epochs.  [default: until convergence]",
    ),
    task,
    click.option(
        "--activation",
        type=create_choice("sigmoid", "tanh", "relu", "identity"),
        help=f"The activation function of the hidden layers.  [default: {defaults.ACTIVATION}]",
    ),
    click.option(
        "--output-activation",
        type=create_choice("sigmoid", "softmax", "identity", "exp"),
        help="The activation function of the output layer, which determines the loss.  "
        "[default: sigmoid, or identity for regression]",
    ),
    click.option(
        "--optimizer",
        type=create_choice(*OPTIMIZERS),
        help="The optimisation algorithm. cg is the course's, lm suits smooth functions, and "
        f"adam suits many rows.  [default: {defaults.OPTIMIZER}]",
    ),
    click.option(
        "--batch-size",
        type=click.IntRange(1),
        help=f"The minibatch size of adam and sgd.  [default: {MinibatchSettings.batch_size}]",
    ),
    click.option(
        "--learning-rate", type=float, help=f"The step size.  [default: {_DEFAULT_LEARNING_RATES}]"
    ),
    click.option(
        "--schedule",
        type=create_choice(*SCHEDULES),
        help=f"The learning rate schedule.  [default: {MinibatchSettings.schedule}]",
    ),
    click.option(
        "--momentum",
        type=float,
        help="The momentum coefficient of sgd, or beta1 of adam.  "
        f"[default: {MinibatchSettings.momentum}]",
    ),
    click.option(
        "--nesterov/--no-nesterov",
        default=None,
        help="Whether sgd uses Nesterov momentum.  [default: nesterov]",
    ),
    click.option(
        "--dropout", type=float, help="The fraction of hidden units that adam and sgd drop."
    ),
    click.option(
        "--class-weight",
        type=create_choice("balanced"),
        help="Give each class the same total weight.",
    ),
    click.option(
        "--scale",
        type=create_choice(*defaults.SCALES),
        help="Input scaling. auto standardises each column, and scales all pixels by one factor.",
    ),
    click.option(
        "--kernel",
        type=create_choice(*KERNELS),
        help=f"The implementation that computes the gradient.  [default: {defaults.KERNEL}]",
    ),
    click.option(
        "--dtype",
        type=create_choice("float64", "float32"),
        help="The precision. float32 is about twice as fast.  [default: float32 for float32 data]",
    ),
    threads,
    seed,
    click.option(
        "--out", type=FILE, help="The model file.  [default: model.npz; an earlier one is renamed]"
    ),
)


def pop_read_settings(settings: dict) -> ReadSettings:
    """Remove the read options from `settings`, and return them."""
    return {name: settings.pop(name) for name in READ_OPTION_NAMES}
