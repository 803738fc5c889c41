"""The `sf3d policies` command and its console output."""

import typer

from sf3d_jax.cli.console import enter_command_context, print_json
from sf3d_jax.cli.options import JsonOption

commands = typer.Typer()


@commands.command("policies", epilog="Example: sf3d policies --json")
def list_policies(as_json: JsonOption = False) -> None:
    """List the built-in policies, with the training command and budget of each."""
    with enter_command_context("Reading"):
        from sf3d_jax.control.policy_io import list_builtin_policies, read_policy_file

        provenance_by_name = {
            name: read_policy_file(name)[1].made_by for name in list_builtin_policies()
        }
    if as_json:
        return print_json(
            [{"name": name, **provenance} for name, provenance in provenance_by_name.items()]
        )
    typer.echo(f"{'Policy':<10} {'Decisions':>11}  Made by")
    for name, provenance in provenance_by_name.items():
        typer.echo(f"{name:<10} {provenance['decisions']:>11,}  {provenance['command']}")
