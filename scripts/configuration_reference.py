"""Generate the configuration reference from the settings classes and their attribute docstrings."""

import json
from collections.abc import Iterator
from typing import Any, get_args

from markdown.extensions.toc import slugify
from pydantic import BaseModel

from scripts.interface_reference import format_table, load_package
from sf3d_jax.learn.recipe import TrainingRecipe
from sf3d_jax.sim.physics.tire import MagicTire
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.tasks.config.evaluation import EvaluationConfig
from sf3d_jax.tasks.config.vehicle import TireSettings, VehicleSettings
from sf3d_jax.tasks.scenarios.distributions import Distribution
from sf3d_jax.workflows.adversary.curriculum import CurriculumConfig
from sf3d_jax.workflows.clone.run import CloneSettings
from sf3d_jax.workflows.generate.sampling_design import SamplingDesign
from sf3d_jax.workflows.identify.fitting import FitSettings
from sf3d_jax.workflows.mine.events import EventThresholds
from sf3d_jax.workflows.search.settings import SearchSettings
from sf3d_jax.workflows.sweep.config import SweepConfig

SECTIONS: dict[str, type[BaseModel]] = {
    "Evaluation config": EvaluationConfig,
    "Training recipe": TrainingRecipe,
    "Sweep config": SweepConfig,
    "Parameter distribution": Distribution,
    "Generation options": SamplingDesign,
    "Search options": SearchSettings,
    "Adversary options": CurriculumConfig,
    "Identification options": FitSettings,
    "Mining options": EventThresholds,
    "Cloning options": CloneSettings,
}
# These settings classes derive fields from a pytree, which therefore holds their docstrings.
SOURCE_PYTREES: dict[type, type] = {VehicleSettings: Vehicle, TireSettings: MagicTire}
BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def find_nested_models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from find_nested_models(argument)


def get_description(model: type[BaseModel], key: str) -> str:
    """Return the attribute docstring of the field `key`, or "" if it has none."""
    for owner in (*model.__mro__, SOURCE_PYTREES.get(model, object)):
        if owner.__module__.startswith("sf3d_jax."):
            definition = load_package()[owner.__module__.removeprefix("sf3d_jax.")]
            owner_definition = definition.members.get(owner.__name__)
            attribute = owner_definition and owner_definition.all_members.get(key)
            if attribute and attribute.docstring:
                return attribute.docstring.value
    return ""


def format_type(schema: dict[str, Any], links: dict[str, str]) -> str:
    """Describe the type and range of a JSON `schema`. `links` maps class names to their links."""
    match schema:
        case {"$ref": reference}:
            return links[reference.rpartition("/")[2]]
        case {"anyOf": options} | {"oneOf": options}:
            options = [option for option in options if option.get("type") != "null"]
            return " or ".join(dict.fromkeys(format_type(option, links) for option in options))
        case {"enum": values}:
            return ", ".join(f"`{value}`" for value in values)
        case {"const": value}:
            return f"`{value}`"
        case {"prefixItems": [item, _]}:
            return f"pair of {format_type(item, links)}"
        case {"items": item}:
            return f"list of {format_type(item, links)}"
        case {"type": "object"}:
            values = schema.get("patternProperties", {}).values()
            value = next(iter(values), schema.get("additionalProperties"))
            return f"names to {format_type(value, links)}" if isinstance(value, dict) else "mapping"
    bounds = [
        f"{sign}\xa0{schema[key]:,.10g}" for key, sign in BOUND_SYMBOLS.items() if key in schema
    ]
    return " ".join([schema.get("type", "any"), ", ".join(bounds)]).strip()


def format_default(schema: dict[str, Any]) -> str:
    if (default := schema.get("default")) is None or "$ref" in schema:
        return ""
    return "`" + json.dumps(default).replace('"', "") + "`"


def format_variant(model: type[BaseModel]) -> str:
    """Return the tag that distinguishes `model` in a tagged union, as in " (disc)", or ""."""
    properties = model.model_json_schema()["properties"].values()
    return "".join(f" ({schema['const']})" for schema in properties if "const" in schema)


def render_model(model: type[BaseModel], path: str, links: dict[str, str]) -> Iterator[str]:
    """Yield the table of `model`, whose keys start with `path`, then those of new nested models."""
    nested_models = {}
    for key, field in model.model_fields.items():
        for nested_model in find_nested_models(field.annotation):
            if nested_model.__name__ not in links:
                title = f"{path}{key}{format_variant(nested_model)}"
                nested_models[nested_model] = title
                links[nested_model.__name__] = f"[{title}](#{slugify(title, '-')})"
    rows = [
        [
            f"`{key}`",
            format_type(schema, links),
            format_default(schema),
            get_description(model, key),
        ]
        for key, schema in model.model_json_schema()["properties"].items()
    ]
    yield format_table(["Key", "Type and range", "Default", "Description"], rows)
    for nested_model, title in nested_models.items():
        yield f"### {title}"
        yield from render_model(nested_model, f"{title}.", links)


def render_configuration_reference() -> str:
    links: dict[str, str] = {}
    blocks = []
    for title, model in SECTIONS.items():
        blocks += [f"## {title}", *render_model(model, "", links)]
    return "\n\n".join(blocks)
