"""The public functions in a warm process, against pandas, joblib and scikit-learn."""

import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import bpfast
from bench.cases import FASHION_DIRECTORY, TABLE_ROW_COUNTS, create_classification_table, write_csv
from bench.harness import measure_median_seconds


def _create_calls(X, y, directory):
    """Return a mapping from a name to `(bpfast's call, the peer's call or None)`."""
    import joblib
    import pandas as pd
    from sklearn import metrics
    from sklearn.inspection import permutation_importance
    from sklearn.neighbors import NearestNeighbors
    from sklearn.neural_network import MLPClassifier

    import bpfast.sklearn

    csv_path = Path(directory, "table.csv")
    model_path = Path(directory, "model.npz")
    peer_path = Path(directory, "model.joblib")
    write_csv(csv_path, X, y)
    model = bpfast.train(X, y, lam="auto")
    ensemble = bpfast.train(X, y)
    peer = MLPClassifier(25).fit(X, y)
    estimator = bpfast.sklearn.MLPClassifier(25).partial_fit(X, y, classes=range(4))

    def compute_peer_metrics():
        probabilities = peer.predict_proba(X)
        metrics.roc_auc_score(y, probabilities, multi_class="ovr")
        metrics.log_loss(y, probabilities)
        metrics.f1_score(y, probabilities.argmax(axis=1), average="macro")

    return {
        "read": (lambda: bpfast.read(csv_path), lambda: pd.read_csv(csv_path).to_numpy()),
        "train": (lambda: bpfast.train(X, y), lambda: MLPClassifier(25).fit(X, y)),
        "train, fixed λ": (lambda: bpfast.train(X, y, lam=1), None),
        "predict": (lambda: model.predict(X), lambda: peer.predict(X)),
        "predict, default options": (lambda: ensemble.predict(X), lambda: peer.predict(X)),
        "predict_proba": (lambda: model.predict_proba(X), lambda: peer.predict_proba(X)),
        "evaluate": (lambda: model.evaluate(X, y), compute_peer_metrics),
        "importance": (
            lambda: bpfast.importance(model, X, y),
            lambda: permutation_importance(peer, X, y),
        ),
        "partial_fit": (lambda: estimator.partial_fit(X, y), lambda: peer.partial_fit(X, y)),
        "save": (lambda: model.save(model_path), lambda: joblib.dump(peer, peer_path)),
        "load": (lambda: bpfast.load(model_path), lambda: joblib.load(peer_path)),
        "per_example": (lambda: bpfast.per_example(model, X, y), None),
        "explain": (
            lambda: bpfast.explain(model, X[0], X, y),
            lambda: NearestNeighbors().fit(X).kneighbors(X[:1]),
        ),
        "audit": (lambda: bpfast.audit(X, y), None),
    }


def _measure_cell(call):
    """Return the milliseconds per `call` as a table cell."""
    if call is None:
        return "-"
    return f"{1000 * measure_median_seconds(call, 0.2):.3g}"


def benchmark_functions():
    """Each public function in a warm process, against pandas, joblib and scikit-learn."""
    warnings.simplefilter("ignore")
    cells_by_name = {}
    for row_count in TABLE_ROW_COUNTS:
        X, y = create_classification_table(row_count)
        with tempfile.TemporaryDirectory() as directory:
            for name, (call, peer_call) in _create_calls(X, y, directory).items():
                call()  # Compile before timing.
                cell = f"{_measure_cell(call)} / {_measure_cell(peer_call)}"
                cells_by_name.setdefault(name, []).append(cell)
    header = [f"{row_count:>20,}" for row_count in TABLE_ROW_COUNTS]
    print(f"{'ms, bpfast / peer, by row count':<32}", *header)
    for name, cells in cells_by_name.items():
        print(f"{name:<32}", *(f"{cell:>20}" for cell in cells))


def benchmark_default_image_training():
    """Default options on Fashion-MNIST, against 15 epochs of scikit-learn's MLP, and on the digits."""
    from sklearn.neural_network import MLPClassifier

    fashion = bpfast.read(FASHION_DIRECTORY)
    bpfast.train(fashion.X[:7000], fashion.y[:7000])  # Compile before timing.
    start_time = time.perf_counter()
    model = bpfast.train(fashion)
    seconds = time.perf_counter() - start_time
    test_set = bpfast.read(FASHION_DIRECTORY, model=model)
    accuracy = model.evaluate(test_set).accuracy
    peer_seconds = measure_median_seconds(
        lambda: MLPClassifier(max_iter=15).fit(fashion.X / 255, fashion.y)
    )
    print(
        f"Fashion-MNIST: test accuracy {accuracy:.2%} in {seconds:.1f} s; "
        f"scikit-learn {peer_seconds:.1f} s"
    )
    X, y = bpfast.load_digits()
    for options in {}, {"lam": "auto"}:
        train_model = partial(bpfast.train, X, y, **options)
        seconds = measure_median_seconds(train_model, 3)
        accuracy = train_model().held_out.score
        print(f"digits, {options}: held-out accuracy {accuracy:.2%} in {seconds:.2f} s")
