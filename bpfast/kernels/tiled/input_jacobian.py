"""The Jacobian of the logits with respect to the inputs: step 3, continued to the input layer."""

from __future__ import annotations

from functools import partial

import numpy as np

from bpfast.arrays.samples import SampleView, is_sparse
from bpfast.kernels.threads import choose_thread_count, run_on_threads
from bpfast.kernels.tiled import steps
from bpfast.kernels.tiled.arguments import KernelArguments
from bpfast.kernels.tiled.drivers import compile_driver
from bpfast.kernels.tiled.gemm import copy_matrix, multiply_matrices
from bpfast.kernels.tiled.memory import Pointer, advance_pointer, as_matrix, as_pointer
from bpfast.kernels.tiled.tile import (
    create_thread_context,
    get_activations,
    get_deltas,
    get_layer_weights,
    get_tile,
    get_unit_count,
    load_tile,
    split_range,
)
from bpfast.kernels.tiled.workspace import Workspace, compute_layout
from bpfast.network import Network


def run_input_jacobian(
    args: KernelArguments,
    memory: Pointer,
    start_stage: int,
    end_stage: int,
    worker: int,
    worker_count: int,
) -> None:
    """A driver that writes the logits and their Jacobian to `args.per_example`."""
    layout, context = args.layout, create_thread_context(args, memory, worker)
    input_count = get_unit_count(args, 0)
    output_count = get_unit_count(args, args.network.output_layer)
    work_offset = worker * layout.work_matrix_rows * layout.value_stride
    work_matrix = advance_pointer(as_pointer(layout.work_matrices, memory), work_offset)
    all_logits = as_pointer(args.per_example.output, memory)
    jacobian = as_pointer(args.per_example.input_jacobian, memory)
    start, end = split_range(0, args.schedule.end, worker, worker_count, layout.tile_capacity)
    for tile_start in range(start, end, layout.tile_capacity):
        example_count = min(layout.tile_capacity, end - tile_start)
        tile = get_tile(args, memory, worker, context, tile_start, tile_start + example_count)
        load_tile(args, tile, tile_start + example_count)
        steps.propagate_forward(args, tile)
        input_delta = as_matrix(work_matrix, input_count, example_count, layout.value_stride, 1)
        _, Theta = get_layer_weights(args, tile, 1)
        logits = advance_pointer(all_logits, tile_start * output_count)
        z = get_activations(args, tile, args.network.output_layer)
        copy_matrix(as_matrix(logits, example_count, output_count, output_count, 1), z.T)
        for k in range(output_count):
            steps.set_one_hot_output_delta(args, tile, k)
            steps.compute_hidden_deltas(args, tile)
            multiply_matrices(input_delta, Theta.T, get_deltas(args, tile, 1), False, context)
            first_row = advance_pointer(jacobian, (tile_start * output_count + k) * input_count)
            rows = as_matrix(first_row, example_count, input_count, output_count * input_count, 1)
            copy_matrix(rows, input_delta.T)


def compute_logits_and_jacobian(
    network: Network, theta: np.ndarray, samples: SampleView, threads: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the last `z` of dense `samples`, and its Jacobian as (examples, outputs, inputs)."""
    input_count, output_count = network.sizes[0], network.sizes[-1]
    row_count, dtype = samples.row_count, samples.dtype
    layout = compute_layout(network, dtype, is_sparse(samples.X))
    worker_count = choose_thread_count(threads, row_count * len(theta) / 2)
    workspace = Workspace(
        network.logit_network,
        samples,
        tile_capacity=min(layout.tile_capacity, row_count),
        tile_count=worker_count,
        worker_count=worker_count,
    )
    workspace.schedule_args.end = row_count
    workspace.allocate_work_matrices(input_count + layout.lane_count)  # GEMM may write padding rows
    z = np.empty((row_count, output_count), dtype)
    jacobian = np.empty((row_count, output_count, input_count), dtype)
    workspace.bind_arrays(workspace.network_args, theta=theta)
    workspace.bind_arrays(workspace.args.per_example, output=z, input_jacobian=jacobian)
    driver = compile_driver(run_input_jacobian, dtype)
    run_on_threads(worker_count, partial(workspace.run_driver, driver, 1))
    return z, jacobian
