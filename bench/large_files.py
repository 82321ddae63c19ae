"""Reading large CSV files, and training on a memory-mapped array."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import bpfast
from bench.cases import FASHION_DIRECTORY

# Prints the seconds, and the increase in peak memory divided by the size of the matrix.
READ_CSV_SCRIPT = """
import sys, time

# Import everything that either library loads lazily, so that imports are not timed.
import chardet, pandas, psutil, pyarrow.compute
import bpfast.io.reading, bpfast.io.tabular.delimited

def get_peak_bytes():
    with open('/proc/self/status') as status:
        return 1024 * next(int(line.split()[1]) for line in status if 'VmHWM' in line)

library, path = sys.argv[1:]
initial_bytes = get_peak_bytes()
start_time = time.perf_counter()
if library == 'bpfast':
    matrix_bytes = bpfast.read(path).X.nbytes
else:
    matrix_bytes = pandas.get_dummies(pandas.read_csv(path)).to_numpy(float).nbytes
print(time.perf_counter() - start_time, (get_peak_bytes() - initial_bytes) / matrix_bytes)
"""

# Prints the training seconds, the cost and the sum of the predictions.
TRAIN_SCRIPT = """
import resource, sys
import numpy as np

mmap_mode = None
if sys.argv[1] == 'mapped':
    mmap_mode = 'r'
    resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))

import bpfast
import bpfast.sklearn

X, y = np.load('X.npy', mmap_mode=mmap_mode), np.load('y.npy')
bpfast.train(X[:9000], y[:9000], lam=1, iters=1).evaluate(X[:9], y[:9])  # Compile before timing.
model = bpfast.train(X, y, lam=1, iters=10)
print(model.run.seconds, model.evaluate(X, y).cost, model.predict(X).sum())
"""


def _run_script(script, *arguments, directory=None):
    """Return the whitespace-separated fields that `script` prints."""
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, cwd=directory, text=True).split()


def _create_float_frame(rng, row_count):
    return pd.DataFrame(rng.normal(size=(row_count, 50))).add_prefix("x")


def _create_pixel_frame(rng, row_count):
    return pd.DataFrame(rng.integers(256, size=(row_count, 784))).add_prefix("p")


def _create_mixed_frame(rng, row_count):
    frame = pd.DataFrame(rng.normal(size=(row_count, 12)).round(4)).add_prefix("x")
    frame.insert(0, "id", range(row_count))
    return frame.mask(frame < -3).assign(city=rng.choice(["Oslo", "Lima", "Pune"], row_count))


# (name, frame generator, row count for about 100 MB)
CSV_CASES = [
    ("17-digit floats", _create_float_frame, 100_000),
    ("pixels", _create_pixel_frame, 36_000),
    ("ID, missing values, categories", _create_mixed_frame, 1_000_000),
]


def benchmark_csv_reading():
    """A 100 MB CSV file into a matrix, against pandas' `read_csv`, `get_dummies` and `to_numpy`."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        for name, create_frame, row_count in CSV_CASES:
            frame = create_frame(rng, row_count)
            frame.assign(label=rng.integers(3, size=row_count)).to_csv(path, index=False)
            runs, peer_runs = [], []
            for _ in range(5):
                runs.append(_run_script(READ_CSV_SCRIPT, "bpfast", path))
                peer_runs.append(_run_script(READ_CSV_SCRIPT, "pandas", path))
            seconds, memory_ratio = np.median(np.array(runs, float), axis=0)
            peer_seconds, _ = np.median(np.array(peer_runs, float), axis=0)
            print(
                f"{name:<30} {path.stat().st_size / 1e6:.0f} MB: bpfast {seconds:.2f} s, "
                f"pandas {peer_seconds:.2f} s; peak memory {memory_ratio:.1f}x the matrix"
            )


def benchmark_memory_map():
    """Training on a 4 GB memory-mapped uint8 array, with private memory limited to 1 GB."""
    total_bytes = psutil.virtual_memory().total
    if total_bytes <= 10**10:
        raise MemoryError(f"the in-memory run needs over 10 GB of RAM, not {total_bytes / 1e9:.1f}")
    X, y = bpfast.read(FASHION_DIRECTORY)
    copy_count = 4 * 10**9 // X.nbytes + 1
    with tempfile.TemporaryDirectory() as directory:
        X_mapped = np.lib.format.open_memmap(
            Path(directory, "X.npy"), "w+", X.dtype, (copy_count * len(X), X.shape[1])
        )
        X_mapped.reshape(copy_count, *X.shape)[:] = X
        X_mapped.flush()
        np.save(Path(directory, "y.npy"), np.tile(y, copy_count))
        for mode in "in memory", "mapped":
            seconds, cost, _ = _run_script(TRAIN_SCRIPT, mode, directory=directory)
            print(
                f"{mode:<10} {X_mapped.nbytes / 1e9:.2f} GB: "
                f"{float(seconds):.1f} s for 10 iterations, cost {cost}"
            )
