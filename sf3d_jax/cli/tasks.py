"""The `sf3d tasks` command."""

import typer

from sf3d_jax.cli.console import enter_command_context, print_json, print_table
from sf3d_jax.cli.options import JsonOption

commands = typer.Typer()


@commands.command("tasks", epilog="Example: sf3d tasks --json")
def list_tasks(as_json: JsonOption = False) -> None:
    """List the tasks of 'sf3d eval --task'. '--task all' runs those in the benchmark."""
    with enter_command_context("Reading"):
        from sf3d_jax.tasks.registry import load_tasks

        benchmark_flags = {
            name: definition.is_benchmark for name, definition in load_tasks().items()
        }
    if as_json:
        return print_json(
            [
                {"name": name, "benchmark": is_benchmark}
                for name, is_benchmark in benchmark_flags.items()
            ]
        )
    rows = (
        [name, "yes" if is_benchmark else "no"] for name, is_benchmark in benchmark_flags.items()
    )
    print_table(["Task", "Benchmark"], rows)
