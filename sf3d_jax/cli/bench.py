"""The `sf3d bench` command."""

from typing import Annotated

import typer

from sf3d_jax.cli.console import enter_command_context
from sf3d_jax.cli.options import (
    ConfigArgument,
    ControllersOption,
    JsonOption,
    SceneOption,
    create_option,
    join_with_commas,
)

commands = typer.Typer()


@commands.command("bench", epilog="Example: sf3d bench --worlds 256")
def run_benchmark(
    config: ConfigArgument = None,
    controller: ControllersOption = None,
    worlds: Annotated[
        int | None,
        create_option(
            "N", "Number of worlds. The default is the config's, or one tile per device."
        ),
    ] = None,
    scene: SceneOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure the throughput of evaluation and training.

    The baselines are Bullet's ray-cast vehicle and the network passes alone. Without a config or a
    controller, the benchmark covers 'idm', the policy 'l1-s0', and training.
    """
    with enter_command_context("Timing") as progress:
        from sf3d_jax.cli import bench_views
        from sf3d_jax.workflows.benchmark.evaluation import bench

        result = bench(
            config, progress, controllers=join_with_commas(controller), worlds=worlds, scene=scene
        )
    bench_views.show_benchmark(result, as_json)
