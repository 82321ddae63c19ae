"""Wall time of CLI commands, each against an equivalent Python script."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from bench.cases import (
    REPOSITORY_DIRECTORY,
    TABLE_ROW_COUNTS,
    create_classification_table,
    write_csv,
)

MINIMAL_NUMBA_SCRIPT = """
import numba, numpy
@numba.njit(parallel=True, cache=True)
def compute_sum(values):
    total = 0.0
    for index in numba.prange(len(values)):
        total += values[index]
    return total
compute_sum(numpy.ones(9))
"""

# Fragments of the peer scripts.
READ_TABLE = """
import joblib, pandas as pd
X = pd.read_csv('table.csv')
y = X.pop('label')
"""
CREATE_MODEL = """
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
model = make_pipeline(StandardScaler(), MLPClassifier(25))
"""
LOAD_MODEL = """
import joblib
model = joblib.load('model.joblib')
"""
IMPORT_PYPLOT = """
import matplotlib.pyplot as plt
"""

# bpfast's arguments, and the peer's script or None. `train` is first: the others load its model.
PEER_SCRIPTS = {
    "train table.csv --out model.npz": f"""{READ_TABLE}{CREATE_MODEL}
joblib.dump(model.fit(X, y), 'model.joblib')
""",
    "evaluate model.npz table.csv": f"""{READ_TABLE}{LOAD_MODEL}
from sklearn.metrics import classification_report
classification_report(y, model.predict(X))
""",
    "predict model.npz table.csv --out predictions.csv": f"""{READ_TABLE}{LOAD_MODEL}
columns = dict(label=model.predict(X), probability=model.predict_proba(X).max(1))
pd.DataFrame(columns).to_csv('predictions.csv')
""",
    "tune table.csv --hidden 25 --lambda 0.1,1 --out tuned.npz": f"""{READ_TABLE}{CREATE_MODEL}
from sklearn.model_selection import GridSearchCV
GridSearchCV(model, dict(mlpclassifier__alpha=[1e-4, 1e-2]), n_jobs=-1).fit(X, y)
""",
    "audit table.csv --out audit.csv": f"""{READ_TABLE}{CREATE_MODEL}
from sklearn.model_selection import cross_val_predict
from cleanlab.rank import get_label_quality_scores
model[-1].early_stopping = True
get_label_quality_scores(y, cross_val_predict(model, X, y, method='predict_proba'))
""",
    "explain model.npz table.csv --example 0 --train table.csv": f"""{READ_TABLE}{LOAD_MODEL}
from sklearn.neighbors import NearestNeighbors
NearestNeighbors().fit(X).kneighbors(X[:1])
""",
    "show confusion model.npz table.csv": f"""{READ_TABLE}{LOAD_MODEL}{IMPORT_PYPLOT}
from sklearn.metrics import ConfusionMatrixDisplay
ConfusionMatrixDisplay.from_estimator(model, X, y)
plt.savefig('plot.png')
""",
    "show curve model.npz": f"""{IMPORT_PYPLOT}{LOAD_MODEL}
plt.plot(model[-1].loss_curve_)
plt.savefig('plot.png')
""",
    "show hidden model.npz": f"""{IMPORT_PYPLOT}{LOAD_MODEL}
plt.imshow(model[-1].coefs_[0])
plt.savefig('plot.png')
""",
    "show data table.csv": f"""{READ_TABLE}{IMPORT_PYPLOT}
plt.imshow(X.sample(40))
plt.savefig('plot.png')
""",
    "importance model.npz table.csv": f"""{READ_TABLE}{LOAD_MODEL}
from sklearn.inspection import permutation_importance
permutation_importance(model, X, y)
""",
    "show effect model.npz table.csv --column x0": f"""{READ_TABLE}{LOAD_MODEL}{IMPORT_PYPLOT}
from sklearn.inspection import PartialDependenceDisplay
PartialDependenceDisplay.from_estimator(model, X, ['x0'], target=0)
plt.savefig('plot.png')
""",
    "export model.npz model.c": f"""{LOAD_MODEL}
import scipy.io
scipy.io.savemat('model.mat', dict(W=model[-1].coefs_[0]))
""",
    "trace model.npz table.csv": f"""{READ_TABLE}{LOAD_MODEL}
model[0].transform(X[:1]) @ model[-1].coefs_[0]
""",
    "check model.npz table.csv": None,
}


class ProcessUsage(NamedTuple):
    seconds: float
    peak_megabytes: float


def measure_process(arguments, directory, **environment):
    """Run Python with `arguments` in `directory`, and return its wall time and peak memory."""
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=directory,
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    if status != 0:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), process.args)
    return ProcessUsage(seconds, usage.ru_maxrss / 1024)


def benchmark_startup():
    """`bpfast train --lambda 1 --iters 50` as a process, against a minimal Numba process."""
    train_digits = ["-m", "bpfast", "train", "--lambda", "1", "--iters", "50", "--out", "model.npz"]
    train_table = ["-m", "bpfast", "train", str(REPOSITORY_DIRECTORY / "docs/customers.csv")]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "minimal.py").write_text(MINIMAL_NUMBA_SCRIPT)
        digits_cache = {"NUMBA_CACHE_DIR": str(Path(directory, "digits-cache"))}
        table_cache = {"NUMBA_CACHE_DIR": str(Path(directory, "table-cache"))}
        measure_process(["minimal.py"], directory, **digits_cache)  # Compile before timing.
        cold_seconds = measure_process(train_digits, directory, **digits_cache).seconds
        cold_table_seconds = measure_process(train_table, directory, **table_cache).seconds
        warm_runs, minimal_runs = [], []
        for _ in range(15):
            warm_runs.append(measure_process(train_digits, directory, **digits_cache))
            minimal_runs.append(measure_process(["minimal.py"], directory, **digits_cache))
        help_runs = [measure_process(["-m", "bpfast", "--help"], directory) for _ in range(5)]
    warm_seconds = statistics.median(run.seconds for run in warm_runs)
    warm_megabytes = statistics.median(run.peak_megabytes for run in warm_runs)
    minimal_seconds = statistics.median(run.seconds for run in minimal_runs)
    print(f"minimal Numba process: {minimal_seconds:.2f} s")
    print(
        f"warm cache: {warm_seconds:.2f} s, {warm_seconds / minimal_seconds:.2f}x minimal; "
        f"{warm_megabytes:.0f} MB"
    )
    print(f"cold cache: {cold_seconds:.1f} s, {cold_seconds / minimal_seconds:.0f}x minimal")
    print(f"cold cache, table with default options: {cold_table_seconds:.1f} s")
    print(f"--help: {statistics.median(run.seconds for run in help_runs):.2f} s")


def benchmark_commands():
    """Each command as a process, against a script that uses pandas and scikit-learn."""
    cells_by_command = {command: [] for command in PEER_SCRIPTS}
    for row_count in TABLE_ROW_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            write_csv(Path(directory, "table.csv"), *create_classification_table(row_count))
            for command, script in PEER_SCRIPTS.items():
                arguments = ["-m", "bpfast", *command.split()]
                seconds = measure_process(arguments, directory).seconds
                if row_count == TABLE_ROW_COUNTS[0]:  # A command's first run may compile.
                    seconds = min(seconds, measure_process(arguments, directory).seconds)
                if script is None:
                    peer_text = "-"
                else:
                    peer_text = f"{measure_process(['-c', script], directory).seconds:.2f}"
                cells_by_command[command].append(f"{seconds:.2f} / {peer_text}")
    header = [f"{row_count:>15,}" for row_count in TABLE_ROW_COUNTS]
    print(f"{'seconds, bpfast / peer, by row count':<36}", *header)
    for command, cells in cells_by_command.items():
        print(f"{command[:36]:<36}", *(f"{cell:>15}" for cell in cells))
