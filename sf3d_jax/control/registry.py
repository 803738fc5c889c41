"""The controller registry, and loading of controllers by name."""

from collections.abc import Callable

import jax

from sf3d_jax.control.grip_idm import GripIDM
from sf3d_jax.control.idm import IDM
from sf3d_jax.control.log_follower import LogFollower
from sf3d_jax.control.pdm.planner import PDM
from sf3d_jax.control.policy import Policy
from sf3d_jax.control.policy_io import find_policy_file, load_policy, suggest_policy
from sf3d_jax.core.plugins import import_object, is_import_path, wrap_user_errors
from sf3d_jax.core.registry import Registry
from sf3d_jax.errors import InputError
from sf3d_jax.sim.controller import Blind, Controller, Team, get_sensor

CONTROLLERS = Registry[Callable[[], Controller]](
    "controller", {"idm": IDM, "idm-grip": GripIDM, "pdm": PDM, "log": LogFollower}
)
"""The registry of controller factories, by the name that `--controller` selects."""
BLIND_SUFFIX = "+blind"  # name suffix that wraps the controller in `Blind`


def is_user_controller(name: str) -> bool:
    """Return whether loading the controller `name` imports user code."""
    return is_import_path(name) and not find_policy_file(name)


def is_builtin_controller(controller: Controller) -> bool:
    """Return whether `controller` uses only built-in code, which is batch-independent."""
    if type(controller) is Team:
        return all(map(is_builtin_controller, controller.members))
    if type(controller) is Blind:
        return is_builtin_controller(controller.wrapped_controller)
    return type(controller) in (*CONTROLLERS.builtins.values(), Policy)


def load_controller(name: str) -> Controller:
    """Load a controller by name.

    Args:
        name: A registered controller, a built-in policy, a policy path or an import path
            `package.module:factory`. The suffix `+blind` wraps the result in `Blind`.

    Returns:
        The controller instance.

    Raises:
        InputError: `name` is unknown, or has `+blind` but no preview sensor.
    """
    if factory := CONTROLLERS.get(name) or CONTROLLERS.get(name.lower()):
        with wrap_user_errors(name):
            return factory()
    if find_policy_file(name):
        return load_policy(name)
    if name.lower().endswith(BLIND_SUFFIX):
        base_controller = load_controller(name[: -len(BLIND_SUFFIX)])
        if not jax.tree.leaves(get_sensor(base_controller)):
            raise InputError(
                f"controller {name!r}: has no preview sensor to disable; remove {BLIND_SUFFIX}"
            )
        return Blind(base_controller)
    if not is_import_path(name):
        raise InputError(
            f"unknown controller {name!r} ({suggest_policy(name, CONTROLLERS)}). Use "
            f"{', '.join(CONTROLLERS)}, a built-in policy, a training directory, or an import "
            "path package.module:factory"
        )
    with wrap_user_errors(name):
        return import_object(name)()
