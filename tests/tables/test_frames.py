"""Training and prediction on pandas data frames."""

import numpy as np
import pandas as pd
import pytest

import bpfast

RNG = np.random.default_rng(0)
CATEGORY_CODES = RNG.integers(12, size=200)
FRAME = pd.DataFrame(RNG.normal(size=(200, 3)), columns=list("abc"))
Y = (FRAME.a > 0).to_numpy()


def train_model(X, y=Y):
    return bpfast.train(X, y, lam=0.1, iters=30)


@pytest.mark.parametrize(
    ("column", "feature_count"),
    [
        (pd.Categorical(10_000 + 37 * CATEGORY_CODES), 12),
        (pd.Categorical(CATEGORY_CODES.astype(str)), 12),
        (pd.cut(CATEGORY_CODES, 4), 4),
        (CATEGORY_CODES > 5, 1),
        (pd.array(CATEGORY_CODES, "Int64"), 1),
        (pd.arrays.SparseArray(CATEGORY_CODES > 5), 1),
        (np.where(CATEGORY_CODES > 5, np.array("x", object), CATEGORY_CODES % 2), 3),
    ],
    ids=[
        "integer-category",
        "string-category",
        "interval",
        "bool",
        "nullable-integer",
        "sparse-bool",
        "mixed-object",
    ],
)
@pytest.mark.parametrize(
    "other_columns", [["a", "b", "c"], []], ids=["with-floats", "without-floats"]
)
def test_column_of_any_dtype_is_encoded_and_matched_by_name(column, feature_count, other_columns):
    frame = FRAME[other_columns].assign(d=column, e=~Y)
    model = train_model(frame)
    assert model.network.sizes[0] == len(other_columns) + feature_count + 1
    reordered_frame = frame.iloc[:, ::-1].assign(unused=[1, "x"] * 100).set_axis([1, "x"] * 100)
    assert np.array_equal(model.outputs(reordered_frame), model.outputs(frame))


@pytest.mark.parametrize(
    "y", [pd.Series(100 + 10 * CATEGORY_CODES, dtype="category"), pd.cut(CATEGORY_CODES, 12)]
)
def test_categorical_target_selects_classification(y):
    assert len(train_model(FRAME, y).classes) == 12


def test_id_column_is_dropped_with_a_warning():
    with pytest.warns(UserWarning, match="'Id': an ID"):
        assert train_model(FRAME.assign(Id=range(200))).schema.input_names == list("abc")


def test_integer_column_names_are_matched_by_name():
    frame = FRAME.set_axis(range(3), axis=1)
    model = train_model(frame[[2, 0, 1]])
    assert np.array_equal(model.outputs(frame), model.outputs(frame[[2, 0, 1]]))


def test_explain_matches_series_values_by_name():
    frame = FRAME.assign(d=np.array(["u", "v"])[CATEGORY_CODES % 2])
    model = train_model(frame)
    reversed_series = frame.iloc[3][::-1]
    from_series = bpfast.explain(model, reversed_series, frame, Y)
    from_frame = bpfast.explain(model, frame[3:4], frame, Y)
    assert np.array_equal(from_series.influences, from_frame.influences)
