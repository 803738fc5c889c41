"""The template registry and the lookup of scenario families by name."""

from dataclasses import replace

from sf3d_jax.core.config.base import expand_path, suggest_name
from sf3d_jax.core.plugins import is_import_path
from sf3d_jax.core.registry import Registry
from sf3d_jax.errors import InputError
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.tasks.scenarios import highway_templates, urban_templates
from sf3d_jax.tasks.scenarios.encounter_template import ENCOUNTER_TEMPLATE
from sf3d_jax.tasks.scenarios.template import ScenarioFamily, Template

_BUILTINS = (
    *highway_templates.HIGHWAY_TEMPLATES,
    *urban_templates.URBAN_TEMPLATES,
    ENCOUNTER_TEMPLATE,
)
TEMPLATES = Registry[Template]("template", {template.name: template for template in _BUILTINS})
"""The registry of scenario templates: a mapping from name to `Template`."""


def resolve_family(name: str, vehicle: Vehicle = Vehicle()) -> ScenarioFamily:
    """Return the scenario family `name`, with `vehicle` as the ego vehicle.

    `name` is a registered template, an OpenSCENARIO path or an import path `package.module:name`.
    """
    if name.lower().endswith((".xosc", ".xml")):
        # Imported lazily because templates do not need the OpenSCENARIO parsers.
        from sf3d_jax.tasks.openscenario.family import OpenScenarioFamily

        return OpenScenarioFamily(expand_path(name), vehicle)
    if not (TEMPLATES.find_name(name) or is_import_path(name)):
        raise InputError(
            f"unknown template {name!r}; {suggest_name(name, TEMPLATES)} "
            "Specify a custom template as package.module:template, or pass an .xosc file"
        )
    template = TEMPLATES.resolve(name)
    if not isinstance(template, Template):
        raise InputError(
            f"template {name!r}: must be an sf3d_jax.Template, not {type(template).__name__}"
        )
    return template if vehicle == Vehicle() else replace(template, vehicle=vehicle)
