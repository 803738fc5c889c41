"""Console output of `sf3d bench`."""

from dataclasses import asdict

from typer import echo

from sf3d_jax.cli.console import format_number, print_json, print_table
from sf3d_jax.errors import format_install_command
from sf3d_jax.workflows.benchmark.evaluation import BenchmarkResult


def show_benchmark(result: BenchmarkResult, as_json: bool) -> None:
    bullet_rate = result.bullet_vehicle_steps_per_second
    if bullet_rate is None:
        echo(
            f"sf3d: to time the Bullet baseline too, run: {format_install_command('bench')}",
            err=True,
        )
    if as_json:
        return print_json(asdict(result))

    rates = {
        f"Paired evaluation, {timing.controller}": timing.vehicle_steps_per_second
        for timing in result.evaluation
    }
    if bullet_rate:
        rates[f"Bullet, physics only (1 core x {result.cores})"] = bullet_rate
    echo(f"{result.device}, {result.cores} cores, jax {result.jax}")
    echo(f"{result.worlds:,} worlds x {result.conditions} conditions\n")
    print_table(
        ["Workload", "M vehicle-steps/s", "x Bullet"],
        (
            [
                workload,
                format_number(rate / 1e6),
                format_number(bullet_rate and rate / bullet_rate, ".1f"),
            ]
            for workload, rate in rates.items()
        ),
    )
    if training := result.training:
        network_rate = training.network_passes_per_second
        rates = {
            f"PPO, {training.preset}, end to end": training.decisions_per_second,
            "Network passes only": network_rate,
        }
        rows = [
            (label, f"{rate / 1e3:.0f}", f"{rate / network_rate:.0%}")
            for label, rate in rates.items()
        ]
        echo()
        print_table(["Training", "k decisions/s", "Fraction"], rows)
    echo(f"\nSetup and compilation (excluded from the rates): {result.compile_seconds:.1f} s")
    echo(f"Peak memory: {format_number(result.peak_memory_mb, '.0f')} MB")
