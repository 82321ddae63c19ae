"""The keywords of `train` and `tune`, and their defaults, which the CLI also reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from bpfast.errors import UnknownOptionError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

    from bpfast.arrays.custom_loss import LossFunction
    from bpfast.arrays.samples import Inputs
    from bpfast.datasets.dataset import Dataset
    from bpfast.model.model import Model
    from bpfast.preprocessing.images import ImageSpec
    from bpfast.preprocessing.preprocessor import Preprocessor
    from bpfast.preprocessing.schema import Schema
    from bpfast.training.training_run import TrainingRun

HIDDEN, ACTIVATION, OPTIMIZER, KERNEL = (25,), "sigmoid", "lbfgs", "tiled"
SCALES = ("auto", "none")
TASKS = ("auto", "classify", "regress")
FOLDS = 5
TUNED_LAMBDAS = (1e-3, 0.01, 0.1, 0.3, 1.0, 3.0, 10.0)
TUNED_HIDDEN = ((10,), (25,), (50,))

OPTIMIZER_OPTIONS = (
    *("batch_size", "learning_rate", "schedule", "momentum", "nesterov", "shuffle", "dropout"),
)
# Any of these turns model selection off.
SINGLE_NETWORK_OPTIONS = (
    *("hidden", "lam", "iters", "activation", "output_activation", "scale", "optimizer"),
    *(*OPTIMIZER_OPTIONS, "kernel", "dtype", "loss", "init", "callback"),
)
READ_OPTIONS = ("ignore", "missing", "header", "decimal", "target_file", "sheet", "encoding")
# What scikit-learn, Keras, PyTorch and CatBoost call each option.
SYNONYMS = {
    "iters": "epochs n_epochs num_epochs max_epochs max_iter max_iters n_iter iterations steps",
    "seed": "random_state random_seed",
    "lam": "lambda lambda_ alpha l2 weight_decay regularization penalty",
    "hidden": "hidden_layer_sizes hidden_size hidden_units layers units",
    "optimizer": "solver optimiser method",
    "learning_rate": "lr learning_rate_init eta",
    "threads": "n_jobs num_threads thread_count",
    "sample_weight": "weights weight",
    "target": "label label_column target_column",
    "validation": "validation_split validation_fraction validation_data eval_set early_stopping",
}


@dataclass(frozen=True)
class Options:
    """The keywords of `train`, `train_many` and `tune`. None stands for a default.

    Any option from `hidden` to `callback` gives a single network, in place of model selection.
    """

    #: The units in each hidden layer, such as (64, 32); 0 for none.
    hidden: int | Sequence[int] | None = None
    #: λ, the strength of the L2 regularisation, or "auto" to choose it by cross-validation.
    lam: float | str | None = None
    #: Iterations, or epochs. By default training runs until the cost stops falling.
    iters: int | None = None
    #: Of the hidden units: "sigmoid", "tanh", "relu" or "identity".
    activation: str | None = None
    #: "sigmoid", "softmax", "identity" or "exp". Each has its own loss.
    output_activation: str | None = None
    #: "auto" standardises the features and a regression's targets, and "none" does not.
    scale: str | None = None
    #: "lbfgs", "cg", "lm", "adam" or "sgd".
    optimizer: str | None = None
    #: The examples in each step of adam or sgd.
    batch_size: int | None = None
    #: The step size of adam or sgd.
    learning_rate: float | None = None
    #: The decay of the learning rate: "constant", "invscaling", "adaptive" or "linear".
    schedule: str | None = None
    #: The momentum of sgd, or Adam's β1.
    momentum: float | None = None
    #: Whether sgd's momentum is Nesterov's, as it is by default.
    nesterov: bool | None = None
    #: Whether adam and sgd shuffle the examples in each epoch, as they do by default.
    shuffle: bool | None = None
    #: The fraction of hidden units that adam and sgd drop in each step.
    dropout: float | None = None
    #: The implementation of the gradient: "tiled", "loop" or "vectorised".
    kernel: str | None = None
    #: float64 or float32. By default only float32 data is computed in float32.
    dtype: DTypeLike | None = None
    #: A custom `loss(z, y)`, which returns each row's loss and its derivative by `z`.
    loss: LossFunction | None = None
    #: A model to start from.
    init: Model | None = None
    #: It is called with the training run after each iteration, and stops it by returning True.
    callback: Callable[[TrainingRun], object] | None = None

    #: "classify" or "regress". By default it is inferred from `y`.
    task: str = "auto"
    #: The target column or columns, if `X` is a data frame that holds them.
    target: str | int | Sequence[str | int] | None = None
    #: Columns of a data frame to use although they would be left out, such as IDs.
    keep: str | int | Sequence[str | int] = ()
    #: The label of each output, if `y` may lack some.
    classes: ArrayLike | None = None
    #: The weight of each example. A row of weight 0 has no effect.
    sample_weight: ArrayLike | None = None
    #: The weight of each class: a dict, or "balanced" for equal totals.
    class_weight: str | Mapping[object, float] | None = None
    #: A fraction of the examples to hold out, a pair `(X, y)`, or a function that reads a
    #: `Dataset`, given the fitted preprocessor.
    validation: float | tuple[Inputs, Inputs] | Callable[[Preprocessor], Dataset] | None = None
    #: The layout of pixels. By default it is detected from `X`.
    picture: ImageSpec | None = None
    #: A table's columns, from `read`, for the model to keep.
    schema: Schema | None = None
    #: The same seed gives the same bits, whatever the number of threads.
    seed: int = 0
    #: By default, every core that the process may use.
    threads: int | None = None
    #: A Dask scheduler's address. By default it is the current client's.
    cluster: str | None = None

    @property
    def selects_model(self) -> bool:
        """Whether no option describes the network or its training."""
        return all(getattr(self, name) is None for name in SINGLE_NETWORK_OPTIONS)


_OPTION_NAMES = frozenset(field.name for field in fields(Options))


def parse_options(keywords: Mapping[str, object]) -> Options:
    """Create `Options`, or raise an error that suggests the option meant by an unknown keyword."""
    for keyword in sorted(keywords.keys() - _OPTION_NAMES):
        raise UnknownOptionError(f"unknown keyword {keyword}=. {_suggest_option(keyword)}")
    return Options(**keywords)  # type: ignore[arg-type]


def _suggest_option(keyword: str) -> str:
    from difflib import get_close_matches

    if keyword in READ_OPTIONS:
        return "It is an option of bpfast.read"
    meanings = {name: option for option, names in SYNONYMS.items() for name in names.split()}
    meanings |= {name: name for name in _OPTION_NAMES}
    for match in get_close_matches(keyword, sorted(meanings), n=1, cutoff=0.7):
        return f"Use {meanings[match]}="
    return f"The options are {', '.join(sorted(_OPTION_NAMES))}"
