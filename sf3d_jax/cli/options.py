"""Options and arguments shared by several commands."""

from pathlib import Path
from typing import Annotated, Any

import typer


def create_option(metavar: str, help_text: str, *names: str) -> Any:
    """Create an option that takes a value. Without `names`, the flag is the parameter's name."""
    return typer.Option(*names, metavar=metavar, help=help_text)


ConfigArgument = Annotated[
    Path | None,
    typer.Argument(metavar="[CONFIG]", help="A YAML file. Flags override it.", show_default=False),
]
ControllersOption = Annotated[
    list[str] | None,
    create_option(
        "C",
        "'idm', 'idm-grip', 'pdm', 'log', a built-in policy such as 'l1-s0', a training directory, "
        "or package.module:factory. Repeat it to run several. With '+blind' after its name, "
        "its preview shows a dry, level road.",
        "--controller",
    ),
]
ConditionsOption = Annotated[
    list[str] | None,
    create_option(
        "A,B",
        "Names such as 'mu0.18', 'grade-4.5' and 'grade+3_mu0.35', or custom conditions. "
        "The default is all 21. The reference is always run.",
    ),
]
SceneOption = Annotated[
    Path | None,
    create_option(
        "FILE",
        "An OpenDRIVE, CommonRoad or Waymo file, or a directory of such files, to drive on.",
        "--scene",
    ),
]
SceneArgument = Annotated[
    Path, typer.Argument(metavar="FILE", help="A map or a log, or a directory of such files.")
]
SceneIndexOption = Annotated[int | None, create_option("N", "Zero-based index of the scene.")]
WorldCountOption = Annotated[
    int | None, create_option("N", "Number of worlds. The default is 32, or one for each log.")
]
WorldSeedOption = Annotated[
    int | None, create_option("S", "The first world's seed. The default is 100000.")
]
RunSeedOption = Annotated[int | None, create_option("S", "Random seed. The default is 0.")]
VehicleOption = Annotated[
    str | None,
    create_option(
        "V",
        "'sedan' (the default), 'suv', 'van', 'truck', or a .yaml file with a vehicle section.",
        "--vehicle",
    ),
]
TireOption = Annotated[
    str | None,
    create_option("T", "'linear' (the default), 'pacejka', or package.module:name.", "--tire"),
]
AbsOption = Annotated[
    bool | None, typer.Option("--abs/--no-abs", help="Anti-lock braking.", show_default=False)
]
TractionControlOption = Annotated[
    bool | None,
    typer.Option(
        "--traction-control/--no-traction-control", help="Limit wheelspin.", show_default=False
    ),
]
DriveOption = Annotated[str | None, create_option("D", "Driven wheels: 'rear', 'front' or 'all'.")]
ModelOption = Annotated[
    str | None,
    create_option("M", "Vehicle model: 'wheels' (the default) or the kinematic 'bicycle'."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]


def join_with_commas(values: list[str] | None) -> str | None:
    return None if values is None else ",".join(values)


def build_vehicle_overrides(
    preset: str | None,
    tire: str | None,
    anti_lock: bool | None = None,
    traction_control: bool | None = None,
    drive: str | None = None,
    model: str | None = None,
) -> dict[str, Any]:
    """Return vehicle overrides nested as in the config, so that each flag changes one key."""
    from sf3d_jax.tasks.config.vehicle_serialization import TIRES

    if tire and not TIRES.find_name(tire):  # a flag may import code, unlike a config
        TIRES.register(tire, TIRES.resolve(tire))
    driver_aids = {"abs": anti_lock, "traction_control": traction_control}
    aid_overrides = {
        name: {"active": active} for name, active in driver_aids.items() if active is not None
    }
    return {
        "preset": preset,
        "tire": {"model": tire},
        "drive": drive,
        "model": model,
    } | aid_overrides
