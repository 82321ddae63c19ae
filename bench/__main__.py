"""Run the named benchmarks. The default is `gradient kernels training`."""

import os

import click

# These variables slow NumPy down. OpenBLAS reads them on import, so remove them first.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

from bench import (
    cluster,
    commands,
    estimators,
    full_batch,
    function_fitting,
    inspection,
    large_files,
    public_api,
    small_fits,
    smooth_functions,
    sparse_inputs,
    tables,
)

BENCHMARKS = {
    "gradient": full_batch.benchmark_gradient,
    "kernels": full_batch.benchmark_kernels,
    "training": full_batch.benchmark_training,
    "sweep": full_batch.benchmark_sweep,
    "wide": full_batch.benchmark_wide_layers,
    "scaling": full_batch.benchmark_scaling,
    "avx2": full_batch.benchmark_avx2,
    "epochs": estimators.benchmark_epochs,
    "predict": estimators.benchmark_predict,
    "many-fits": estimators.benchmark_many_fits,
    "quality": estimators.benchmark_quality,
    "memory": estimators.benchmark_memory,
    "auto-lambda": estimators.benchmark_auto_lambda,
    "train-many": small_fits.benchmark_train_many,
    "sparse": sparse_inputs.benchmark_sparse_inputs,
    "lm": function_fitting.benchmark_levenberg_marquardt,
    "custom-loss": function_fitting.benchmark_custom_loss,
    "jacobian": function_fitting.benchmark_jacobian,
    "tables": tables.benchmark_tables,
    "million": tables.benchmark_million_rows,
    "smooth": smooth_functions.benchmark_smooth_functions,
    "per-example": inspection.benchmark_per_example,
    "audit": inspection.benchmark_audit,
    "removal": inspection.benchmark_removal,
    "startup": commands.benchmark_startup,
    "commands": commands.benchmark_commands,
    "functions": public_api.benchmark_functions,
    "fashion": public_api.benchmark_default_image_training,
    "reading": large_files.benchmark_csv_reading,
    "mapped": large_files.benchmark_memory_map,
    "cluster": cluster.benchmark_cluster,
}
DEFAULT_NAMES = "gradient", "kernels", "training"
# "\b" stops Click from rewrapping the list.
EPILOG = "\b\n" + "\n".join(
    f"{name:<12} {benchmark.__doc__}" for name, benchmark in BENCHMARKS.items()
)


@click.command(help=__doc__, epilog=EPILOG)
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)), metavar="NAME...")
@click.option("--seed", default=0, help="Random seed for the shapes of `sweep`.")
@click.option("--count", default=60, help="Number of shapes in `sweep`.")
@click.option("--chart", help="Save a plot of the results of `sweep` to this file.")
def main(names, seed, count, chart):
    for name in names or DEFAULT_NAMES:
        benchmark = BENCHMARKS[name]
        print(f"\n{name}: {benchmark.__doc__}")
        if name == "sweep":
            benchmark(seed, count, chart)
        else:
            benchmark()


if __name__ == "__main__":
    main()
