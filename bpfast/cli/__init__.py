"""The command line. Commands import their dependencies lazily, so that `--help` is fast."""

from __future__ import annotations

import gc
import io
import os
import sys
import warnings

import click

import bpfast
from bpfast import progress
from bpfast.cli import (
    analyse,
    check,
    evaluate,
    ex4,
    export,
    importance,
    predict,
    show,
    trace,
    train,
    tune,
)
from bpfast.errors import BaselineWarning, InputError, is_command_line
from bpfast.text import escape_control_characters

STATUS_KEY = "bpfast.status"


class _CommandGroup(click.Group):
    """A command group that reports input errors in one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> object:
        previous_settings = progress.shown, progress.delay_seconds
        progress.shown = True
        if sys.stderr.isatty():
            progress.delay_seconds = 0.3
        token = is_command_line.set(True)
        try:
            with progress.show_progress("Starting bpfast") as status, warnings.catch_warnings():
                ctx.meta[STATUS_KEY] = status
                warnings.simplefilter("ignore", BaselineWarning)  # The report has a line for it.
                return super().invoke(ctx)
        except InputError as error:
            raise click.ClickException(escape_control_characters(error)) from None
        except MemoryError as error:
            raise click.ClickException(f"out of memory. {error}") from None
        except BrokenPipeError:
            raise
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(
                escape_control_characters(f"{prefix}{error.strerror or error}")
            ) from None
        finally:
            is_command_line.reset(token)
            progress.shown, progress.delay_seconds = previous_settings

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, remaining_args = super().resolve_command(ctx, args)
        if status := ctx.meta.get(STATUS_KEY):  # Absent during shell completion.
            status.title = f"Running bpfast {name}"
        return name, command, remaining_args

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_CommandGroup,
    commands=[
        train.train,
        evaluate.evaluate,
        predict.predict,
        importance.importance,
        tune.tune,
        check.check,
        trace.trace,
        show.show,
        ex4.ex4,
        analyse.audit,
        analyse.explain,
        export.export,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Example: bpfast train --lambda 1 --iters 50",
)
@click.version_option(bpfast.__version__, prog_name="bpfast")
def cli() -> None:
    """Train small dense networks on a CPU, fast, and see what each example did.

    DATA is a file of examples. It defaults to the bundled digits, which are also called "digits".
    "-" is standard input.
    MODEL is a saved model, or a file of Theta matrices. Examples count from 0.
    """


def main() -> None:
    """Run the command line, with process-wide settings that suit a short-lived process."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            # On Windows a redirected stream uses cp1252, which cannot encode many labels.
            stream.reconfigure(
                encoding=None if stream.isatty() else "utf-8", errors="backslashreplace"
            )
    # Idle BLAS threads spin and compete with the kernel's. Only `vectorised` benefits from them.
    if not any("vectorised" in argument for argument in sys.argv):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # Importing Numba allocates many objects but no garbage.
    try:
        cli(prog_name="bpfast", windows_expand_args=False)  # A quoted pattern is one DATA argument.
    finally:
        gc.freeze()  # Skip the final garbage collection at exit.
