"""JSON-compatible descriptions of scenario templates and their parameters."""

from collections.abc import Iterable, Mapping
from typing import Any

from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.tasks.scenarios.extensions import extend_family
from sf3d_jax.tasks.scenarios.parameter_space import Parameter
from sf3d_jax.tasks.scenarios.registry import TEMPLATES, resolve_family
from sf3d_jax.workflows.library.sweep_factory import resolve_sweep_config


def list_templates(
    template: ConfigInput = None,
    parameters: Mapping[str, Any] | None = None,
    constraints: Iterable[str] = (),
    duration: float | None = None,
) -> list[dict[str, Any]]:
    """Describe one scenario template, or all registered templates.

    Args:
        template: A template name, YAML file or mapping; None selects all templates.
        parameters: Distributions or values that replace the template's.
        constraints: Constraints added to the template's.
        duration: Scenario duration in s; by default the template's.

    Returns:
        Per template, a dict with `name`, `version`, `seconds`, `parameters` and `constraints`.
    """
    descriptions = []
    overrides = {"parameters": parameters, "duration": duration}
    for source in [template] if template else TEMPLATES:
        config = resolve_sweep_config(source, overrides, constraints)
        family = extend_family(resolve_family(config.template), config.add, config.duration)
        space = family.space.with_overrides(config.parameters, config.constraints)
        descriptions.append(
            {
                "name": family.name,
                "version": family.version,
                "seconds": config.duration or family.duration,
                "parameters": {
                    name: _describe_parameter(parameter)
                    for name, parameter in space.parameters.items()
                },
                "constraints": [
                    constraint.text
                    for constraint in space.constraints
                    if hasattr(constraint, "text")
                ],
            }
        )
    return descriptions


def _describe_parameter(parameter: Parameter) -> dict[str, Any]:
    distribution = parameter.distribution.model_dump(exclude_defaults=True)
    if parameter.choices:
        distribution["values"] = [parameter.choices[int(index)] for index in distribution["values"]]
    domain = {"choices": parameter.choices} if parameter.choices else {"limits": parameter.limits}
    return {
        "distribution": distribution,
        "unit": parameter.unit,
        "about": parameter.description,
        **domain,
    }
