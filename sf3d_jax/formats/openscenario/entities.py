"""OpenSCENARIO entities: bounding boxes, ego selection and entity references."""

from collections import Counter
from dataclasses import dataclass

from sf3d_jax.core.config.base import MAX_VEHICLES, suggest_name
from sf3d_jax.formats.openscenario.nodes import ScopedElement
from sf3d_jax.formats.source import TrackKind

EGO_NAMES = ("ego", "hero", "ego_vehicle", "egovehicle", "vut", "sut", "host")
MIN_DIMENSION, MAX_DIMENSION = 0.01, 1000.0  # m, per bounding box dimension
IGNORED_ENTITY_TAGS = {
    "Axles": "",
    "Performance": "vehicle performance limit(s)",
    "TrailerHitch": "",
    "TrailerCoupler": "",
}


@dataclass(frozen=True)
class ScenarioEntity:
    name: str
    kind: TrackKind
    size: tuple[float, float, float]  # m: length, width and height
    center_offset: complex  # m from the reference point to the box center, forward + i * left
    has_controller: bool
    node: ScopedElement  # the <Vehicle>, <Pedestrian> or <MiscObject>


class EntityTable:
    """Entities of a scenario, with the ego at index 0."""

    def __init__(self, node: ScopedElement, ego_name: str | None = None) -> None:
        objects = node.get_children("ScenarioObject")
        if not 0 < len(objects) <= MAX_VEHICLES:
            raise node.build_error(
                f"requires 1 to {MAX_VEHICLES} <ScenarioObject>, got {len(objects)}"
            )
        entities = [_read_entity(scenario_object) for scenario_object in objects]
        ego = _select_ego(node, entities, ego_name)
        self.entities = [ego, *(entity for entity in entities if entity is not ego)]
        for scenario_object, entity in zip(objects, entities, strict=True):
            label = "" if entity is ego else "non-ego controller(s)"
            scenario_object.ignore_children(ObjectController=label)
        self.index_by_name = {entity.name: index for index, entity in enumerate(self.entities)}
        if len(self.index_by_name) < len(entities):
            [(name, _)] = Counter(entity.name for entity in entities).most_common(1)
            raise node.build_error(
                f"has <ScenarioObject> elements with a duplicate `name`, {name[:60]!r}"
            )
        self._selections: dict[str, list[int]] = {}
        for selection in node.get_children("EntitySelection"):
            indices = self.resolve_group(selection.get_child("Members"))
            self._selections[selection.get_string("name")] = indices

    def resolve_entity(self, node: ScopedElement) -> int:
        """Return the index of the entity that the `entityRef` of `node` references."""
        if (name := node.get_string("entityRef")) not in self.index_by_name:
            hint = suggest_name(name, self.index_by_name)
            raise node.build_error(f"has entityRef = {name[:60]!r}, which is not an entity; {hint}")
        return self.index_by_name[name]

    def resolve_group(self, node: ScopedElement) -> list[int]:
        """Return the unique entity indices that `node` references by name, selection or type."""
        indices = []
        for child in node.get_children("EntityRef", "ByType"):
            if child.tag == "ByType":
                tags = {"vehicle": "Vehicle", "pedestrian": "Pedestrian"}
                attribute = "type" if child.has_attribute("type") else "objectType"
                tag = child.get_enum(attribute, tags | {"miscellaneous": "MiscObject"})
                indices += [i for i, entity in enumerate(self.entities) if entity.node.tag == tag]
            else:
                selection = self._selections.get(child.get_string("entityRef"))
                indices += selection or [self.resolve_entity(child)]
        return list(dict.fromkeys(indices))


def _read_entity(scenario_object: ScopedElement) -> ScenarioEntity:
    node = scenario_object.resolve_child("Vehicle", "Pedestrian", "MiscObject")
    node.ignore_children(**IGNORED_ENTITY_TAGS, Properties="")
    controllers = scenario_object.get_children("ObjectController")
    box = node.get_child("BoundingBox")
    center, dimensions = box.get_child("Center"), box.get_child("Dimensions")
    length, width, height = (
        dimensions.get_number(attribute, minimum=0) for attribute in ("length", "width", "height")
    )
    if (dimension := max(length, width, height)) > MAX_DIMENSION:
        raise dimensions.build_error(
            f"has a dimension of {dimension:g} m, over the limit of {MAX_DIMENSION:g} m"
        )
    kind_by_tag: dict[str, TrackKind] = {"Vehicle": "vehicle", "Pedestrian": "pedestrian"}
    is_bicycle = node.tag == "Vehicle" and node.get_string("vehicleCategory", "car") == "bicycle"
    return ScenarioEntity(
        scenario_object.get_string("name"),
        "cyclist" if is_bicycle else kind_by_tag.get(node.tag, "other"),
        (max(length, MIN_DIMENSION), max(width, MIN_DIMENSION), max(height, MIN_DIMENSION)),
        complex(center.get_number("x", 0.0), center.get_number("y", 0.0)),
        bool(controllers),
        node,
    )


def _select_ego(
    node: ScopedElement, entities: list[ScenarioEntity], ego_name: str | None
) -> ScenarioEntity:
    """Select a vehicle by priority: `ego_name`, `EGO_NAMES`, having a controller, file order."""
    vehicles = {entity.name: entity for entity in entities if entity.node.tag == "Vehicle"}
    if ego_name is not None and ego_name not in vehicles:
        hint = suggest_name(ego_name, vehicles)
        raise node.build_error(f"has no vehicle {ego_name!r} to use as the ego; {hint}")
    if not vehicles:
        raise node.build_error("has no <Vehicle> to use as the ego")
    return min(
        vehicles.values(),
        key=lambda vehicle: (
            vehicle.name != ego_name,
            vehicle.name.lower() not in EGO_NAMES,
            not vehicle.has_controller,
        ),
    )
