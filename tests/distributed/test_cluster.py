"""Training and prediction on a local Dask cluster agree with a single process."""

import os
import socket
import tracemalloc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from conftest import run_python
from distributed import Client, LocalCluster
from scipy.io import savemat
from sklearn import datasets

import bpfast
from bpfast.sklearn import MLPRegressor
from bpfast.training.options import Options
from bpfast.training.training_data import open_training_partitions, prepare_training_data

# The digits are sorted by class, so every partition lacks some classes.
PARTITION_SIZES = (700, 0, 2500, 1, 0, 1000, 99, 100, 100, 100, 400)


@pytest.fixture(scope="module")
def client():
    settings = {
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": None,
    }
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def dask_digits(digits):
    def load_partition(block_info):
        (start, end), _ = block_info[None]["array-location"]
        return bpfast.load_digits()[0][start:end]

    X = da.map_blocks(load_partition, chunks=(PARTITION_SIZES, (400,)), meta=np.empty((0, 0)))
    return X, da.from_array(digits[1])


def test_cost_and_gradient_match_local(client, digits, dask_digits):
    weights = 1.0 + np.arange(5000) % 3
    options = Options(lam=3, sample_weight=weights)
    with open_training_partitions(*dask_digits, options) as partitions:
        data, config = prepare_training_data(partitions, options)
        network = config.create_network(data.preprocessor)
        theta = network.random_weights()
        cost, gradient = data.get_objective(network, "tiled", None).replace_lambda(3)(theta)
    expected = bpfast.Objective(network, *digits, 3, "vectorised", sample_weight=weights)(theta)
    assert cost == pytest.approx(expected[0], rel=1e-12)
    assert np.linalg.norm(gradient - expected[1]) < 1e-12 * np.linalg.norm(gradient)


@pytest.mark.parametrize("optimizer", ["lbfgs", "cg"])
def test_weights_cost_and_predictions_match_local(client, digits, dask_digits, optimizer):
    model, local = (
        bpfast.train(*data, lam=1, iters=8, optimizer=optimizer) for data in (dask_digits, digits)
    )
    np.testing.assert_allclose(model.theta, local.theta, atol=1e-9)
    assert model.evaluate(*dask_digits).cost == pytest.approx(
        model.evaluate(*digits).cost, rel=1e-12
    )
    assert np.array_equal(model.predict(dask_digits[0]).compute(), model.predict(digits[0]))


def test_killing_one_worker_does_not_change_the_weights(client, dask_digits):
    killed_process_ids = []

    def kill_one_worker(fit):
        if fit.iteration == 3:
            process_id = min(client.run(os.getpid).values())
            psutil.Process(process_id).kill()
            killed_process_ids.append(process_id)

    expected = bpfast.train(*dask_digits, lam=1, iters=6)
    model = bpfast.train(*dask_digits, lam=1, iters=6, callback=kill_one_worker)
    assert len(killed_process_ids) == 1
    assert np.array_equal(model.theta, expected.theta)
    client.wait_for_workers(2)


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"u": rng.normal(1e3, 9, 600), "kind": np.repeat(list("abc"), 200)})
    return frame.assign(target=frame.u * (frame.kind == "b") + rng.normal(size=600))


def test_frame_with_categorical_column_trains_and_predicts(client, frame):
    dask_frame = dd.from_pandas(frame, npartitions=3)
    model = bpfast.train(dask_frame[["u", "kind"]], dask_frame.target, iters=15, validation=0.2)
    assert (
        model.schema.input_names == ["u", "kind=a", "kind=b", "kind=c"]
        and model.run.validation_score > 0.99
    )
    np.testing.assert_allclose(model.predict(dask_frame).compute(), model.predict(frame))


def test_small_partitions_give_same_schema_and_weights_as_one_frame(client):
    rng = np.random.default_rng(0)
    city, weights = rng.integers(60, size=300), rng.random(300)
    X = pd.DataFrame({"city": [f"c{n}" for n in city], "name": [f"n{n}" for n in range(300)]})
    values, labels = pd.DataFrame({"u": city % 7.5, "v": -1.5 * city}), pd.Series(city % 5 > 0)
    balanced = {"class_weight": "balanced", "sample_weight": weights}
    for y, options in (values, {}), (labels, balanced):
        dask_frame = [dd.from_pandas(data_frame, npartitions=5) for data_frame in (X, y)]
        with pytest.warns(UserWarning, match="Left out column 'name'") as records:
            remote, local = (
                bpfast.train(*data, lam=1, iters=5, **options) for data in (dask_frame, (X, y))
            )
        assert (
            remote.schema == local.schema and sum("'name'" in str(w.message) for w in records) == 2
        )
        np.testing.assert_allclose(remote.theta, local.theta, atol=1e-9)


def test_cli_results_on_parquet_files_match_local(client, frame, run):
    frame.loc[[5, 400], "u"] = np.nan
    for file_index, rows in enumerate([slice(0, 0), slice(0, 150), slice(150, 600)]):
        frame[rows].assign(id=frame.index[rows]).to_parquet(f"{file_index}.parquet")
    cluster = "--cluster", client.scheduler.address
    for command in (
        ("train", "*.parquet", "--lambda", 1, "--iters", 5),
        ("evaluate", "model.npz", "*.parquet"),
    ):
        assert run(*command, *cluster, "--json").json["cost"] == pytest.approx(
            run(*command, "--json").json["cost"], rel=1e-9
        )
    remote, local = (
        run("predict", "model.npz", "*.parquet", "--json", *flags).json for flags in (cluster, ())
    )
    assert remote["values"] == pytest.approx(local["values"]) and remote["ids"]["id"] == list(
        map(str, range(600))
    )


def test_client_memory_does_not_grow_with_row_count(client):
    def measure_peak_bytes(row_count):
        X = da.random.default_rng(0).random((row_count, 50), chunks=(row_count // 4, 50))
        tracemalloc.start()
        bpfast.train(X, X[:, 0] > 0.5, lam=1, iters=2)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(4000) + 2**20 > measure_peak_bytes(1_000_000)


def test_minibatch_optimizer_is_rejected(client, dask_digits):
    with pytest.raises(bpfast.InputError, match="adam cannot run on a cluster"):
        bpfast.train(*dask_digits, optimizer="adam", lam=1)


def test_unreachable_scheduler_is_reported(run):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        result = run("train", "x.csv", "--cluster", address, status=1)
    assert "no Dask scheduler responds" in result.stderr


def test_worker_without_bpfast_is_reported(client, dask_digits):
    def disable_bpfast_import():
        import sys

        sys.modules["bpfast"] = None

    client.run(disable_bpfast_import, workers=list(client.nthreads())[:1])
    with pytest.raises(bpfast.InputError, match="has no bpfast"):
        bpfast.train(*dask_digits)
    client.restart()


def test_implicit_client_listens_only_on_loopback():
    script = """
import psutil
from bpfast.distributed.client import connect_client
# The scheduler and the worker each open an HTTP port.
with connect_client(None) as client:
    assert client.submit(abs, -1).result() == 1
    print(*(c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"))
"""
    assert set(run_python("-c", script).stdout.split()) == {"127.0.0.1"}


@pytest.mark.parametrize(
    "reorder_rows",
    [lambda frame: frame, lambda frame: frame.set_index("k"), lambda frame: frame.shuffle("k")],
    ids=["unchanged", "set_index", "shuffle"],
)
def test_features_and_labels_stay_aligned_after_reordering(client, tmp_path, reorder_rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"k": rng.integers(50, size=20_000), "a": rng.normal(size=20_000), "b": 1.0}
    )
    dd.from_pandas(frame.assign(label=frame.a > 0), npartitions=6).to_parquet(
        tmp_path, write_index=False
    )
    dask_frame = reorder_rows(dd.read_parquet(tmp_path))
    model = bpfast.train(dask_frame[["a", "b"]], dask_frame["label"], lam=0.01, iters=10)
    assert model.evaluate(dask_frame[["a", "b"]], dask_frame["label"]).accuracy > 0.99


def test_labels_from_a_different_shuffle_are_rejected(client, frame):
    dask_frame = dd.from_pandas(frame, npartitions=3).shuffle("kind")
    with pytest.raises(bpfast.InputError, match="different shuffles"):
        bpfast.train(dask_frame[["u"]].to_dask_array(), dask_frame.target.to_dask_array(), lam=1)


def test_differently_fitted_estimators_get_distinct_task_keys(client):
    X = np.random.default_rng(0).normal(size=(50, 2))
    first, second = (
        MLPRegressor(solver="lbfgs", random_state=0, tol=0.01).fit(X, X[:, n]) for n in (0, 1)
    )
    futures = [client.submit(MLPRegressor.predict, model, X) for model in (first, second)]
    assert np.array_equal(client.gather(futures), [first.predict(X), second.predict(X)])


def test_mat_weights_infer_classes_from_all_partitions(client, tmp_path):
    X, y = datasets.load_iris(return_X_y=True)
    model = bpfast.train(X, y, lam=0.1, scale="none")
    savemat(
        tmp_path / "w.mat",
        dict(zip(["Theta1", "Theta2"], model.network.layers(model.theta), strict=True)),
    )
    chunks = da.from_array(X, (50, 4)), da.from_array(y, 50)
    assert (
        bpfast.load(tmp_path / "w.mat").evaluate(*chunks).accuracy == model.evaluate(X, y).accuracy
    )


def test_column_empty_in_first_file_is_kept(client, run, shared):
    arguments = "train", shared / "cases/late-column/*.csv", "--lambda", 1, "--iters", 5, "--json"
    remote, local = (
        run(*arguments, "--cluster", client.scheduler.address).json,
        run(*arguments).json,
    )
    assert remote["sizes"] == [2, 25, 2] and remote["cost"] == pytest.approx(local["cost"])
    assert (remote["label"], remote["notes"]) == (local["label"], local["notes"])


def test_tune_matches_local(client):
    X, y = datasets.load_iris(return_X_y=True)
    options = {"lam": [0.1, 100], "hidden": [4], "folds": 3, "iters": 15}
    single_partition = bpfast.tune(da.from_array(X, -1), da.from_array(y, -1), **options)
    local = bpfast.tune(X, y, **options)
    np.testing.assert_allclose(
        [row[1:] for row in single_partition.table], [row[1:] for row in local.table], rtol=1e-6
    )
    _, best, model = bpfast.tune(da.from_array(X, (40, 4)), da.from_array(y, 40), **options)
    assert best.lam == 0.1 and best.score > 0.9
    np.testing.assert_allclose(model.theta, single_partition.model.theta, atol=1e-7)


def test_levenberg_marquardt_and_classification_metrics_match_local(client):
    X = np.random.default_rng(0).normal(size=(300, 3))
    y = np.sin(X[:, 0]) + X[:, 1]
    options = {"optimizer": "lm", "hidden": 4, "iters": 8}
    model = bpfast.train(X, y, **options)
    dask_model = bpfast.train(da.from_array(X, (70, 3)), da.from_array(y, 70), **options)
    np.testing.assert_allclose(dask_model.theta, model.theta, atol=1e-6)
    labels = y > X[:, 2]
    model = bpfast.train(X, labels, lam=1, iters=2)
    local, remote = model.evaluate(X, labels), model.evaluate(da.from_array(X, (70, 3)), labels)
    for name in "auc", "f1", "log_loss", "brier":
        assert getattr(remote, name) == pytest.approx(getattr(local, name))


def test_training_survives_the_loss_of_every_worker(client):
    X, y = datasets.load_iris(return_X_y=True)
    killed_process_ids = []

    def kill_workers_once(_):
        if not killed_process_ids:
            killed_process_ids.extend(client.run(os.getpid).values())
            for process_id in killed_process_ids:
                psutil.Process(process_id).kill()

    arrays, options = (da.from_array(X, (50, 4)), da.from_array(y, 50)), {"lam": 1, "iters": 4}
    model = bpfast.train(*arrays, callback=kill_workers_once, **options)
    assert len(killed_process_ids) == 2
    np.testing.assert_allclose(model.theta, bpfast.train(X, y, **options).theta, atol=1e-9)
    client.wait_for_workers(2)


def test_shuffled_frame_with_target_column_matches_local(client, frame):
    shuffled = dd.from_pandas(frame.assign(k=np.arange(600) * 7 % 600), npartitions=3).set_index(
        "k"
    )
    options = {"target": "target", "lam": 1, "iters": 3}
    assert bpfast.train(shuffled, **options).history == pytest.approx(
        bpfast.train(frame, **options).history
    )


def test_dask_array_accepts_pandas_string_labels(client):
    X, y = datasets.load_iris(return_X_y=True)
    labels = pd.Series(np.array(["a", "b", "c"])[y])
    model = bpfast.train(da.from_array(X, (40, 4)), labels, lam=1, iters=3)
    np.testing.assert_allclose(
        model.theta, bpfast.train(X, labels, lam=1, iters=3).theta, atol=1e-9
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("row", [0, 301, 599])
def test_text_value_in_one_partition_is_typed_as_in_one_frame(client, row):
    frame = pd.DataFrame({"rooms": (np.arange(600) % 3).astype(str), "x": np.sin(np.arange(600))})
    frame.loc[row, "rooms"] = "3+"
    models = [
        bpfast.train(data.assign(y=data.x * 2), target="y", lam=1, iters=3)
        for data in (dd.from_pandas(frame, npartitions=4), frame)
    ]
    np.testing.assert_allclose(*(model.theta for model in models), atol=1e-9)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("differing_partition", [None, 0, 1, 2])
def test_feature_is_dropped_only_if_it_copies_the_label_in_every_partition(
    client, differing_partition
):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=600), "label": rng.integers(2, size=600)})
    is_flipped = np.arange(600) // 200 == differing_partition
    frame["forecast"] = np.where(is_flipped, 1 - frame.label, frame.label)
    model = bpfast.train(dd.from_pandas(frame, npartitions=3), target="label", lam=1, iters=1)
    expected_names = ["x"] if differing_partition is None else ["x", "forecast"]
    assert model.schema.input_names == expected_names


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_feature_that_differs_from_the_label_outside_the_preview_is_kept(client):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=30_000), "label": rng.integers(2, size=30_000)})
    is_flipped = (frame.index >= 11_000) & (frame.index < 14_000)
    frame["forecast"] = np.where(is_flipped, 1 - frame.label, frame.label)
    model = bpfast.train(dd.from_pandas(frame, npartitions=3), target="label", lam=1, iters=1)
    assert model.schema.input_names == ["x", "forecast"]


def test_dask_array_trains_without_an_explicit_client():
    script = """
import bpfast, dask.array as da
X = da.random.default_rng(0).random((100, 2), chunks=(50, 2))
print(len(bpfast.train(X, X[:, 0] > 0.5, lam=1, iters=2).history))
"""
    assert run_python("-c", script).stdout == "2\n"
