"""OpenSCENARIO XML access: parameter substitution, catalog resolution and visit tracking."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from sf3d_jax.core.config.base import suggest_name
from sf3d_jax.errors import InputError
from sf3d_jax.formats.opendrive.attributes import get_required_attribute
from sf3d_jax.formats.openscenario.parameters import (
    ParameterValue,
    build_scope,
    get_parameter_name,
    resolve_value,
)
from sf3d_jax.formats.xml import Element, build_element_error, peek_xml, read_xml

ROOT_TAG = "OpenSCENARIO"
UNSUPPORTED_MESSAGE = "is not supported, and would change the motion"
MAX_CATALOG_REFERENCES = 10_000  # resolved per variant
MAX_CATALOG_DEPTH = 20  # nesting depth of catalog entries
MAX_CATALOG_FILES = 1000  # per directory
MAX_MAGNITUDE = 1e9  # of any numeric attribute
_BOOLEAN_LITERALS = {
    "true": True,
    "false": False,
    "1": True,
    "0": False,
    "True": True,
    "False": False,
}


def read_root(path: Path, referrer: Element | None = None) -> Element:
    """Return the root of the XML file at `path`. Errors cite `referrer`, which references it."""
    try:
        if path.is_file():
            return read_xml(path)
        reason = "is not a file"
    except OSError as error:
        reason = f"cannot be read: {error.strerror or error}"
    if referrer is None:
        raise InputError(f"{path}: {reason}")
    raise build_element_error(referrer, f"references {str(path)[-300:]}, which {reason}")


@dataclass
class OpenScenarioDocument:
    """Parser state that is shared by all variants of a scenario file."""

    directory: Path
    visited_elements: set[Element] = field(default_factory=set)
    # Elements first visited since the last call of `check_all_visited`.
    unchecked_elements: list[Element] = field(default_factory=list)
    # Values are the labels to report; an empty label is not reported.
    ignored_elements: dict[Element, str] = field(default_factory=dict)
    # Keyed by directory, catalog name and entry name.
    catalogs: dict[Path, dict[str, dict[str, Element]]] = field(default_factory=dict)
    catalog_directories: list[Path] = field(default_factory=list)  # of the current variant
    reference_count: int = 0  # catalog references resolved for the current variant

    @property
    def ignored_counts(self) -> Counter[str]:
        return Counter(filter(None, self.ignored_elements.values()))

    def check_all_visited(self) -> None:
        """Raise `InputError` for an element neither visited nor ignored; it may affect motion."""
        for parent in self.unchecked_elements:
            for element in () if parent in self.ignored_elements else parent:
                if element not in self.visited_elements:
                    raise build_element_error(element, UNSUPPORTED_MESSAGE)
        self.unchecked_elements.clear()

    def get_catalog_entries(self, reference: Element, name: str) -> dict[str, Element]:
        """Return the entries of the catalog `name`, loading catalog directories lazily."""
        catalogs: dict[str, dict[str, Element]] = {}
        for directory in self.catalog_directories:
            if directory not in self.catalogs:
                self.catalogs[directory] = _load_catalogs(directory)
            catalogs |= self.catalogs[directory]
            if name in catalogs:
                return catalogs[name]
        if missing_paths := [path for path in self.catalog_directories if not path.is_dir()]:
            hint = f"the directory {missing_paths[0]} does not exist"
        else:
            hint = suggest_name(name, catalogs, "available catalogs: {}")
        raise build_element_error(
            reference, f"references the unknown catalog {name[:60]!r}; {hint}"
        )


def _load_catalogs(directory: Path) -> dict[str, dict[str, Element]]:
    """Return the catalogs in `directory`, keyed by name and by file stem, which some tools use."""
    try:
        paths = sorted(path for path in directory.glob("*.[xX][oO][sS][cC]") if path.is_file())
        if len(paths) > MAX_CATALOG_FILES:
            raise InputError(
                f"{directory}: has {len(paths):,} catalog files, "
                f"over the limit of {MAX_CATALOG_FILES:,}"
            )
        roots = {path: read_root(path) for path in paths if peek_xml(path) != ("", False)}
    except OSError as error:
        raise InputError(f"{directory}: cannot be read: {error.strerror or error}") from None
    catalogs = defaultdict[str, dict[str, Element]](dict)
    for path, root in roots.items():
        for catalog in root.iterchildren("Catalog"):
            for name in (catalog.get("name", ""), path.stem):
                catalogs[name] |= {entry.get("name", ""): entry for entry in catalog}
    return dict(catalogs)


@dataclass(frozen=True)
class ScopedElement:
    """XML element with its parameter scope. Construction marks the element as visited."""

    element: Element
    scope: Mapping[str, ParameterValue]
    document: OpenScenarioDocument
    catalog_stack: tuple[Element, ...] = ()  # enclosing catalog entries, outermost first

    def __post_init__(self) -> None:
        if self.element not in self.document.visited_elements:
            self.document.visited_elements.add(self.element)
            self.document.unchecked_elements.append(self.element)

    @property
    def tag(self) -> str:
        return str(self.element.tag)

    def build_error(self, reason: str) -> InputError:
        return build_element_error(self.element, reason)

    def build_unsupported_error(self, qualifier: str = "") -> InputError:
        return self.build_error(f"{qualifier} {UNSUPPORTED_MESSAGE}".lstrip())

    def mark_ignored(self, label: str = "") -> None:
        """Ignore this element's subtree. A nonempty `label`, such as "signal(s)", is reported."""
        self.document.ignored_elements[self.element] = label

    def ignore_children(self, **labels_by_tag: str) -> None:
        for child in self.get_children(*labels_by_tag):
            child.mark_ignored(labels_by_tag[child.tag])

    def get_children(self, *tags: str) -> list[ScopedElement]:
        return [self._wrap_child(element) for element in self.element.iterchildren(*tags)]

    def find_child(self, *tags: str) -> ScopedElement | None:
        element = next(self.element.iterchildren(*tags), None)
        return None if element is None else self._wrap_child(element)

    def get_child(self, *tags: str) -> ScopedElement:
        """Return the first child with one of `tags` (any tag if empty), or raise `InputError`."""
        if child := self.find_child(*tags):
            return child
        if len(self.element) == 1 and self.element[0] not in self.document.visited_elements:
            raise build_element_error(
                self.element[0], f"is not supported here; <{self.tag}> requires a <{tags[0]}>"
            )
        raise self.build_error(f"requires a <{'> or <'.join(tags)}>" if tags else "is empty")

    def has_attribute(self, attribute: str) -> bool:
        return attribute in self.element.attrib

    def get_value(self, attribute: str, default: ParameterValue | None = None) -> ParameterValue:
        if default is not None and not self.element.get(attribute, "").strip():
            return default
        text = get_required_attribute(self.element, attribute)
        return resolve_value(self.element, text, self.scope)

    def get_string(self, attribute: str, default: str | None = None) -> str:
        value = self.get_value(attribute, default)
        return value if isinstance(value, str) else f"{value:.15g}"

    def get_number(
        self, attribute: str, default: float | None = None, minimum: float = -MAX_MAGNITUDE
    ) -> float:
        value = self.get_value(attribute, default)
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if not minimum <= number <= MAX_MAGNITUDE:
            expected = f"a number from {minimum:g} to {MAX_MAGNITUDE:g}"
            raise self.build_error(f"requires {expected} as `{attribute}`, got {str(value)[:40]!r}")
        return number

    def get_integer(
        self, attribute: str, default: int | None = None, minimum: float = -MAX_MAGNITUDE
    ) -> int:
        if not (number := self.get_number(attribute, default, minimum)).is_integer():
            raise self.build_error(f"requires an integer as `{attribute}`, got {number:g}")
        return int(number)

    def get_enum[T](
        self, attribute: str, choices: Mapping[str, T], default: str | None = None
    ) -> T:
        if (key := self.get_string(attribute, default)) not in choices:
            expected = ", ".join(choices)
            raise self.build_error(f"requires one of {expected} as `{attribute}`, got {key[:40]!r}")
        return choices[key]

    def get_keyword(self, attribute: str, keywords: str, default: str | None = None) -> str:
        """Return the value of `attribute`, which must be in the space-separated `keywords`."""
        return self.get_enum(attribute, {key: key for key in keywords.split()}, default)

    def get_boolean(self, attribute: str, default: bool = False) -> bool:
        return self.get_enum(attribute, _BOOLEAN_LITERALS, str(default))

    def get_path(self, attribute: str) -> Path:
        return self.document.directory / self.get_string(attribute, ".").replace("\\", "/")

    def bind_parameters(
        self, assignments: Mapping[str, ParameterValue] | None = None
    ) -> ScopedElement:
        """Return a copy with this element's parameters in scope, overridden by `assignments`."""
        self.ignore_children(ParameterDeclarations="")
        return replace(self, scope=build_scope(self.element, self.scope, assignments or {}))

    def resolve_child(self, *tags: str) -> ScopedElement:
        """Return the child with one of `tags`, or the entry that a <CatalogReference> selects."""
        return self.get_child(*tags, "CatalogReference").resolve_reference(*tags)

    def resolve_reference(self, *tags: str) -> ScopedElement:
        """Return this element, or the catalog entry that it references, with parameters bound."""
        if self.tag != "CatalogReference":
            return self.bind_parameters()
        entries = self.document.get_catalog_entries(self.element, self.get_string("catalogName"))
        if (name := self.get_string("entryName")) not in entries:
            hint = suggest_name(name, entries)
            raise self.build_error(f"references the unknown catalog entry {name[:60]!r}; {hint}")
        entry = entries[name]
        if entry in self.catalog_stack:
            raise self.build_error(f"references {name[:60]!r} cyclically")
        if len(self.catalog_stack) == MAX_CATALOG_DEPTH:
            raise self.build_error(
                f"references {name[:60]!r}, which exceeds nesting depth {MAX_CATALOG_DEPTH}"
            )
        if entry.tag not in tags:
            raise self.build_error(
                f"references a <{entry.tag!s}>; expected <{'> or <'.join(tags)}>"
            )
        self.document.reference_count += 1
        if self.document.reference_count > MAX_CATALOG_REFERENCES:
            raise self.build_error(
                f"exceeds the scenario limit of {MAX_CATALOG_REFERENCES:,} catalog references"
            )
        assignments = {
            get_parameter_name(assignment.element, "parameterRef"): assignment.get_value(
                "value", ""
            )
            for group in self.get_children("ParameterAssignments")
            for assignment in group.get_children("ParameterAssignment")
        }
        node = ScopedElement(entry, self.scope, self.document, (*self.catalog_stack, entry))
        return node.bind_parameters(assignments)

    def _wrap_child(self, element: Element) -> ScopedElement:
        return ScopedElement(element, self.scope, self.document, self.catalog_stack)
