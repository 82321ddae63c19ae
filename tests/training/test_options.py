"""An option has an effect, or is an error that names the right one."""

import numpy as np
import pytest

import bpfast
from bpfast import InputError

pytestmark = pytest.mark.quick

X = np.random.default_rng(0).normal(size=(60, 3))
y = (X[:, 0] > 0).astype(int)
MINIBATCH_OPTIONS = {
    "learning_rate": 0.1,
    "batch_size": 7,
    "dropout": 0.3,
    "schedule": "linear",
    "momentum": 0.5,
}


@pytest.mark.parametrize("name", MINIBATCH_OPTIONS)
@pytest.mark.parametrize("optimizer", [{}, {"optimizer": "lbfgs"}, {"optimizer": "cg"}])
def test_minibatch_option_without_a_minibatch_optimizer_is_refused(name, optimizer):
    with pytest.raises(InputError, match=f"{name}.* no effect.*adam and sgd"):
        bpfast.train(X, y, **{name: MINIBATCH_OPTIONS[name]}, **optimizer)


@pytest.mark.parametrize("name", MINIBATCH_OPTIONS)
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_minibatch_option_changes_the_weights(name, optimizer):
    options = {"optimizer": optimizer, "lam": 1, "iters": 3}
    changed = bpfast.train(X, y, **options, **{name: MINIBATCH_OPTIONS[name]})
    assert not np.array_equal(changed.theta, bpfast.train(X, y, **options).theta)


def test_command_line_error_spells_the_flag(run):
    message = run("train", "--learning-rate", 0.1, status=1).stderr
    assert "--learning-rate has no effect" in message and "--optimizer adam" in message


@pytest.mark.parametrize(
    ("keyword", "suggestion"),
    [
        ("epochs", "iters"),
        ("random_state", "seed"),
        ("alpha", "lam"),
        ("n_jobs", "threads"),
        ("hiden", "hidden"),
    ],
)
@pytest.mark.parametrize("function", [bpfast.train, bpfast.tune])
def test_unknown_keyword_names_the_right_one(function, keyword, suggestion):
    with pytest.raises(TypeError, match=f"{keyword}.*{suggestion}"):
        function(X, y, **{keyword: 1})


@pytest.mark.parametrize("options", [{"target": "a"}, {"keep": "a"}, {"missing": -1}])
def test_column_option_with_an_array_is_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        bpfast.train(X, y, lam=1, iters=1, **options)


@pytest.mark.parametrize("options", [{"sheet": "a"}, {"encoding": "gbk"}, {"decimal": ","}])
def test_table_option_with_an_array_file_is_refused(tmp_path, options):
    np.savez(tmp_path / "d.npz", X=X, y=y)
    with pytest.raises(InputError, match=next(iter(options))):
        bpfast.read(tmp_path / "d.npz", **options)


@pytest.mark.parametrize("options", [{"hidden": 3}, {"activation": "tanh"}])
def test_option_that_contradicts_init_is_refused(options):
    model = bpfast.train(X, y, lam=1, iters=1)
    with pytest.raises(InputError, match=next(iter(options))):
        bpfast.train(X, y, init=model, **options)
