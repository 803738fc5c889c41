"""Loading of settings from YAML. Scalars are read as strings and converted by their field type."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from sf3d_jax.core.config.base import Settings, expand_path
from sf3d_jax.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 200_000  # with each alias counted in full

# Alternative keys for one setting: overriding one removes the other.
MUTUALLY_EXCLUSIVE_KEYS = ({"share", "vehicles"}, {"drive", "front_drive_share"}, {"film", "rain"})

ConfigInput = str | Path | Mapping[str, Any] | None


class _TextLoader(yaml.SafeLoader):
    """A loader that keeps `no`, `010` and `1:30` as strings; YAML 1.1 gives False, 8 and 90."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"nested more than {MAX_DEPTH} levels deep")
        event = self.peek_event()
        if getattr(event, "tag", None):
            raise yaml.MarkedYAMLError(
                problem="YAML !tags are not supported", problem_mark=event.start_mark
            )
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


_TextLoader.add_implicit_resolver(
    "tag:yaml.org,2002:null", re.compile("^(?:~|null|Null|NULL|)$"), [*"~nN", ""]
)
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), ["<"])


def load_explicit_settings(
    model: type[Settings], source: ConfigInput, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the settings explicit in `source`, merged with the non-None `overrides`."""
    if isinstance(source, str | Path):
        settings = model.parse(read_yaml(expand_path(source)), str(source))
    else:
        settings = model.parse(source or {})
    return deep_merge(settings.model_dump(exclude_unset=True), _drop_none_values(overrides))


def deep_merge(base: Any, overrides: Any) -> Any:
    """Merge `overrides` into `base` recursively."""
    if not (isinstance(base, Mapping) and isinstance(overrides, Mapping)):
        return overrides
    replaced_keys = {
        key
        for keys in MUTUALLY_EXCLUSIVE_KEYS
        if keys & overrides.keys()
        for key in keys - overrides.keys()
    }
    base = {key: value for key, value in base.items() if key not in replaced_keys}
    return {**base, **{key: deep_merge(base.get(key), value) for key, value in overrides.items()}}


def _drop_none_values(overrides: Any) -> Any:
    if not isinstance(overrides, Mapping):
        return overrides
    return {key: _drop_none_values(value) for key, value in overrides.items() if value is not None}


def read_yaml(path: Path) -> Any:
    """Return the single document in `path`, or an empty mapping if there is none."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path}: the file size must be at most 1 MiB")
        loader = _TextLoader(content)
        root = loader.get_single_node()
        if root is None:
            return {}
        _check_tree(root)
        document = loader.construct_document(root)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line_prefix = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(
            f"{path}: {line_prefix}{', '.join(filter(None, (error.context, error.problem)))}"
        ) from None
    except yaml.reader.ReaderError:
        raise InputError(f"{path}: is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: {error}") from None
    return {} if document is None else document


def _check_tree(root: yaml.Node) -> None:
    """Reject duplicate keys, which YAML would drop, and unbounded alias expansion."""
    pending_nodes = [root]
    value_count = 1
    while pending_nodes:
        node = pending_nodes.pop()
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            seen_keys = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode) or key.value in seen_keys:
                    problem = (
                        f"duplicate key {key.value!r}"
                        if isinstance(key, yaml.ScalarNode)
                        else f"a key must be a string, got a {key.id}"
                    )
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen_keys.add(key.value)
                children.append(value)
        value_count += len(children)
        if value_count > MAX_VALUES:
            raise yaml.YAMLError(f"contains more than {MAX_VALUES:,} values")
        pending_nodes += children
