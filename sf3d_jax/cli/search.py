"""The `sf3d search` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sf3d_jax.cli import adversary, library_options, options
from sf3d_jax.cli.console import enter_command_context
from sf3d_jax.cli.options import JsonOption, build_vehicle_overrides, create_option
from sf3d_jax.errors import InputError

commands = typer.Typer()


@commands.command("search", epilog="Example: sf3d search cut-in --set friction=0.4..1 --estimate")
def run_failure_search(
    template: Annotated[
        str,
        typer.Argument(
            metavar="TEMPLATE_OR_YAML",
            help="A name from 'sf3d generate --list', package.module:template, or a YAML file. "
            "Flags override it.",
        ),
    ],
    method: Annotated[
        str | None,
        create_option(
            "M",
            "'bayesian' (the default), 'genetic', 'cross-entropy', 'gradient' or 'random'; or "
            "'scenepilot' or 'adversary', which learn to drive the second actor. "
            "With --estimate, 'cross-entropy' (the default) or 'random'.",
        ),
    ] = None,
    budget: Annotated[
        str | None,
        create_option(
            "N",
            "Number of runs. The default is 1024; with --estimate 20000; for an adversary 100000.",
        ),
    ] = None,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="Estimate the probability of failure.")
    ] = False,
    rarest: Annotated[
        float | None, create_option("P", "Exclude this fraction of least typical scenarios.")
    ] = None,
    batch: Annotated[
        int | None, create_option("N", "Runs per iteration. The default is the method's.")
    ] = None,
    seed: options.RunSeedOption = None,
    keep: Annotated[
        int | None,
        create_option("N", "Maximum stored failures: 100, or for an adversary 4 for each start."),
    ] = None,
    boundary: Annotated[
        str | None, create_option("A,B", "Parameters to plot, such as 'friction,gap'.")
    ] = None,
    starts: adversary.StartsOption = None,
    score: adversary.ScoreOption = None,
    choose_road: adversary.ChooseRoadOption = None,
    lead: adversary.LeadOption = None,
    distributions: library_options.DistributionsOption = None,
    constraints: library_options.ConstraintsOption = None,
    controller: library_options.EgoControllerOption = None,
    vehicle: options.VehicleOption = None,
    tire: options.TireOption = None,
    anti_lock: options.AbsOption = None,
    duration: library_options.DurationOption = None,
    tags: library_options.NewTagsOption = None,
    library: library_options.LibraryOption = library_options.DEFAULT_LIBRARY_PATH,
    out: Annotated[
        Path | None, create_option("DIR", "Output directory. The default is under results/.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Find where a controller fails, how often, and whether the road is the cause.

    Failures are paired with a dry, level road and stored in the library. The output directory
    contains all runs and a plot of the failure boundary. Repeat the command to resume an
    interrupted search.
    """
    search_options = {
        "estimate": estimate or None,
        "rarest": rarest,
        "batch": batch,
        "boundary": boundary,
    }
    adversary_options = {"starts": starts, "score": score, "choose_road": choose_road, "lead": lead}
    is_adversary = (method or "").strip().lower() in adversary.ADVERSARY_METHODS
    with enter_command_context("Searching") as progress:
        from sf3d_jax.cli.search_views import show_findings

        for name, value in (search_options if is_adversary else adversary_options).items():
            if value is not None:
                requirement = "is incompatible with" if is_adversary else "requires"
                flag = name.replace("_", "-")
                raise InputError(f"--{flag}: {requirement} --method scenepilot or adversary")
        arguments: dict[str, Any] = {
            "parameters": library_options.parse_distributions(distributions),
            "constraints": constraints or (),
            "controller": controller,
            "vehicle": build_vehicle_overrides(vehicle, tire, anti_lock),
            "duration": duration,
            "library": library,
            "tags": tags or (),
            "out": out,
            "out_root": "results",
            "progress": lambda completed_count, total_count, failure_count: progress(
                completed_count, total_count, f"{failure_count:,} failed"
            ),
            "method": method,
            "budget": budget,
            "seed": seed,
            "keep": keep,
            **(adversary_options if is_adversary else search_options),
        }
        if is_adversary:
            from sf3d_jax.workflows.adversary.run import find_avoidable

            crashes = find_avoidable(template, **arguments)
        else:
            from sf3d_jax.workflows.search.run import find_failures

            findings = find_failures(template, **arguments)
    if is_adversary:
        adversary.show_crashes(crashes, library, as_json)
    else:
        show_findings(findings, library, as_json)
