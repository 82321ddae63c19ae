"""Inference of a table's header, target and ID columns, and matching new data to that schema."""

import numpy as np
import pandas as pd
import pytest

import bpfast
from bpfast import InputError

RNG = np.random.default_rng(0)
COLUMN_GENERATORS = {
    "float": lambda: RNG.normal(size=40).round(3),
    "category": lambda: RNG.choice(["acc", "more"], 40),
    "binary": lambda: RNG.integers(2, size=40),
    "sequence": lambda: np.arange(1, 41),
    "text": lambda: [f"word{n}" for n in range(40)],
    "yes_no": lambda: RNG.choice(["yes", "no"], 40),
    "mostly_empty": lambda: ["call back", "", "", "", ""] * 8,
    "region": lambda: RNG.choice(["EU", "NA", "APAC"], 40),
    "mixed": lambda: np.tile(["more", "2", "4", "3"], 10),
}


def write_table(path, header, column_types):
    """Write a 40-row CSV file. `column_types` is space-separated keys of `COLUMN_GENERATORS`."""
    columns = [COLUMN_GENERATORS[column_type]() for column_type in column_types.split()]
    frame = pd.DataFrame(dict(enumerate(columns)))
    frame.to_csv(path, index=False, header=header.split(",") if header else False)
    return path


@pytest.mark.parametrize(
    ("header", "column_types", "targets", "inputs"),
    [
        (
            "PassengerId,Survived,Name,Sex,Fare",
            "sequence binary text category float",
            ["Survived"],
            ["Sex", "Fare"],
        ),
        ("400,410,420,label", "float float float category", ["label"], ["400", "410", "420"]),
        ("hours,age,score", "sequence float float", ["score"], ["hours", "age"]),
        ("Position,Level,Salary", "text sequence float", ["Salary"], ["Level"]),
        ("Zeile,a,b,c,d", "sequence float float float category", ["d"], ["a", "b", "c"]),
        ("CO,NO,target", "float float float", ["target"], ["CO", "NO"]),
        ("X1,X2,Y1,Y2", "float float float float", ["Y1", "Y2"], ["X1", "X2"]),
        ("x,y,colour", "float float category", ["colour"], ["x", "y"]),
        ("Shop,2021,2022,2023", "text float float float", ["2023"], ["2021", "2022"]),
        (
            "Region,age,score,bought",
            "category float float yes_no",
            ["bought"],
            ["Region", "age", "score"],
        ),
        ("a,b,Comment,kind", "float float mostly_empty category", ["kind"], ["a", "b"]),
        ("a,b,region", "float float region", ["region"], ["a", "b"]),
        ("", "binary binary binary", ["2"], ["0", "1"]),
        ("", "region mixed category", ["2"], ["0", "1"]),
        ("", "sequence category float float float", ["1"], ["2", "3", "4"]),
    ],
)
def test_target_and_input_columns_are_inferred(header, column_types, targets, inputs, tmp_path):
    data = bpfast.read(write_table(tmp_path / "t.csv", header, column_types))
    assert list(data.schema.targets) == targets
    assert [column.name for column in data.schema.inputs] == inputs
    assert len(data.X) == 40


@pytest.mark.parametrize(
    "header", ["area,quality,rooms,price", "Class,a,b,pleased", "id,price,b,sqft"]
)
def test_target_is_ambiguous_when_name_and_position_disagree(header, tmp_path):
    with pytest.raises(InputError, match="target="):
        bpfast.read(write_table(tmp_path / "t.csv", header, "float float float float"))


def test_headerless_rows_are_aligned_with_the_schema_or_rejected(tmp_path):
    path = tmp_path / "t.csv"
    data = bpfast.read(write_table(path, "Id,a,b,label", "sequence float float category"))
    model = bpfast.train(data, lam=1, iters=1)
    for row in "7,1.5,2.5,acc", "7,1.5,2.5", "1.5,2.5", "1.5,2.5,acc":
        path.write_text(row)
        assert bpfast.read(path, model=model, labels=False).X.tolist() == [[1.5, 2.5]]
    for row in "1.5,2.5,2", "7,8,1.5,2.5":
        path.write_text(row)
        with pytest.raises(InputError, match="in this order: a, b"):
            bpfast.read(path, model=model, labels=False)
    path.write_text("a,b\n1,2\n,\n3,4\n,\n")
    assert bpfast.read(path, model=model, labels=False).X[::2].tolist() == [[1, 2], [3, 4]]


def test_targets_match_by_name_and_yes_no_matches_1_and_0(tmp_path):
    frame = pd.DataFrame(
        {"u": COLUMN_GENERATORS["float"](), "flag": COLUMN_GENERATORS["category"]()}
    ).replace({"acc": "yes", "more": "no"})
    frame = frame.assign(p=frame.u * 2, q=100 * (frame.flag == "yes"))
    model = bpfast.train(frame[["u", "flag"]], frame[["p", "q"]], lam=0.01)
    assert model.evaluate(frame, frame[["q", "p"]]).r2 > 0.99
    frame.assign(flag=frame.q // 100).to_csv(tmp_path / "t.csv", index=False)
    assert model.evaluate(*bpfast.read(tmp_path / "t.csv", model=model)).r2 > 0.99


@pytest.mark.parametrize(
    ("name", "first_value", "is_kept"),
    [
        ("Order Date", 45292, False),
        ("saleDate", 20240101, False),
        ("timestamp", 1_704_067_200, False),
        ("price", 45292, True),
        ("days_to_date", 12, True),
        ("candidate", 45292, True),
    ],
)
@pytest.mark.parametrize("dtype", [int, str])
def test_numeric_date_columns_are_dropped(name, first_value, is_kept, dtype, tmp_path):
    frame = pd.DataFrame(
        {
            name: first_value + np.arange(40) % 28,
            "x": COLUMN_GENERATORS["float"](),
            "label": [0, 1] * 20,
        }
    )
    frame.astype({name: dtype}).to_parquet(tmp_path / "t.parquet")
    data = bpfast.read(tmp_path / "t.parquet")
    assert data.schema.input_names == ([name, "x"] if is_kept else ["x"])
    assert data.notes == ([] if is_kept else [f"Left out column {name!r}: dates."])


def test_target_name_in_the_first_row_identifies_the_header(tmp_path):
    data = bpfast.read(
        write_table(tmp_path / "t.csv", "Region,2023,Bought", "category float yes_no"),
        target="Bought",
    )
    assert set(data.y) == {"yes", "no"}


@pytest.mark.parametrize(
    ("header", "column_types", "reason"),
    [
        ("a,b,kind,action", "float float category mostly_empty", "mostly empty"),
        ("a,b,kind,Comment", "float float category mostly_empty", r"left out \(remarks"),
        ("a,b,kind,who", "float float category text", "mostly unique text"),
        ("a,b,kind,is_train", "float float category binary", "split the rows"),
        ("a,b,kind,Year", "float float category binary", "a year"),
        ("kind,a,b,vote", "category float float yes_no", "could be column 'kind' or column 'vote'"),
    ],
)
def test_unsuitable_last_column_raises_instead_of_selecting_another_target(
    header, column_types, reason, tmp_path
):
    with pytest.raises(InputError, match=f"{reason}.*target='kind'"):
        bpfast.read(write_table(tmp_path / "t.csv", header, column_types))


def test_values_that_resemble_aggregate_labels_are_kept(tmp_path):
    frame = pd.DataFrame({"claim": ["Total loss", "Dent"] * 10, "doors": 2, "label": [1, 0] * 10})
    frame.assign(dog=["Rex"] * 19 + ["Max"]).to_csv(tmp_path / "t.csv", index=False)
    assert len(bpfast.read(tmp_path / "t.csv").X) == 20


def test_boolean_labels_match_classes_1_and_0(tmp_path):
    path = tmp_path / "t.csv"
    model = bpfast.train(bpfast.read(write_table(path, "a,label", "float binary")), lam=1)
    expected = model.evaluate(*bpfast.read(path))
    pd.read_csv(path).astype({"label": bool}).to_csv(path, index=False)
    assert model.evaluate(*bpfast.read(path, model=model)).cost == expected.cost
