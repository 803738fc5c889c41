"""Error handling, progress display, and JSON and table output for all commands."""

import gc
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Any

import typer

from sf3d_jax.errors import ClusterError, DivergenceError, InputError

EXIT_FAILURE = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERRUPTED = 130
DISTRIBUTED_COMMANDS = ("eval", "train", "generate", "search")


@contextmanager
def enter_command_context(
    activity: str, configure_backend: bool = True
) -> Iterator[Callable[..., None]]:
    """Yield a callback that updates a progress bar labeled `activity`, and handle errors.

    An `InputError` exits with status 2. Commands that do not simulate pass
    `configure_backend=False` to avoid importing JAX.
    """
    from rich import progress
    from rich.console import Console

    gc.set_threshold(100_000)  # importing and tracing allocate many long-lived objects
    error_console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    bar = progress.Progress(
        *columns,
        console=error_console,
        transient=True,
        disable=not sys.stderr.isatty(),
        refresh_per_second=4,
    )
    task = bar.add_task("Preparing", total=None, note="")
    labels = iter(["Compiling"])  # the first update precedes the first tile

    def report_progress(completed_count: float, total_count: int, note: str = "") -> None:
        label = next(labels, activity)
        bar.update(task, description=label, completed=completed_count, total=total_count, note=note)

    try:
        # A user's controller may print, and standard output is reserved for the result.
        with _join_process_group(), bar, redirect_stdout(sys.stderr):
            if configure_backend:
                with freeze_imports():
                    from sf3d_jax.execution.backend import tune

                tune()
            yield report_progress
    except (InputError, DivergenceError, ClusterError) as error:
        typer.echo(f"sf3d: error: {error}", err=True)
        raise typer.Exit(
            EXIT_INVALID_INPUT if isinstance(error, InputError) else EXIT_FAILURE
        ) from None
    except KeyboardInterrupt:
        typer.echo(
            "sf3d: interrupted. Evaluation, training, generation and searches resume "
            "when you repeat the command.",
            err=True,
        )
        raise typer.Exit(EXIT_INTERRUPTED) from None


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Exempt the modules that the block imports from garbage collection, at exit too.

    Traversing and deallocating JAX and Matplotlib is otherwise a large part of a short command.
    Frozen objects may never be finalized, so the block must not import a user's code.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _join_process_group() -> Iterator[None]:
    """Run the block on all processes for `DISTRIBUTED_COMMANDS`, else only on process 0.

    The other processes exit after the block, or instead of it, so only process 0 prints a result.
    """
    from sf3d_jax.cluster.environment import detect_process_config
    from sf3d_jax.cluster.process_group import together

    config = detect_process_config()
    if any(command in DISTRIBUTED_COMMANDS for command in sys.argv[1:2]):
        with together(config):
            yield
    elif config.is_coordinator:
        yield
    else:
        message = f"sf3d: process {config.process_index} skips this command; process 0 runs it"
        typer.echo(message, err=True)
    if not config.is_coordinator:
        raise typer.Exit


def format_number(value: float | None, format_spec: str = ".3f") -> str:
    return "-" if value is None else format(value, format_spec)


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2, allow_nan=False))


def print_result[T](result: T, as_json: bool, print_text: Callable[[T], None]) -> None:
    """Print a dataclass instance, or a list of them, as JSON or with `print_text`."""
    if as_json:
        typer.echo(json.dumps(result, indent=2, allow_nan=False, default=asdict))
    else:
        print_text(result)


def print_diagnostics(level: str, messages: Iterable[str]) -> None:
    """Print each message to standard error, prefixed with `level`, such as "warning"."""
    for message in messages:
        typer.echo(f"sf3d: {level}: {message}", err=True)


def print_table(
    titles: Sequence[str], rows: Iterable[Sequence[str]], bold_rows: Iterable[bool] = ()
) -> None:
    """Print a table with a left-aligned first column. Cells are neither markup nor truncated."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [
        Column(title, justify="right" if index else "left") for index, title in enumerate(titles)
    ]
    table = Table(
        *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True
    )
    bold_flags = iter(bold_rows)
    for row in rows:
        table.add_row(*map(Text, row), style="bold" if next(bold_flags, False) else None)
    Console(width=1000).print(table)
