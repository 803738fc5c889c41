"""Named extension points: tasks, tire models, file formats, controllers and templates."""

from collections import ChainMap
from collections.abc import Iterator, Mapping

from sf3d_jax.core.config.base import normalize_key, suggest_name
from sf3d_jax.core.plugins import import_object, is_import_path, wrap_user_errors
from sf3d_jax.errors import InputError


class Registry[T](Mapping[str, T]):
    """A mapping from names to implementations of one extension point.

    An entry is an object or its import path `module:name`. A path is imported on lookup, so an
    unused entry costs no start-up time.

    Args:
        kind: The type of the entries, for error messages, such as `"task"`.
        entries: The built-in entries by name. The attribute `builtins` holds only these.
    """

    def __init__(self, kind: str, entries: Mapping[str, T | str]) -> None:
        self.kind = kind
        self.builtins = dict(entries)
        self._entries = ChainMap[str, T | str]({}, self.builtins)

    def register(self, name: str, entry: T | str) -> None:
        """Add `entry` under `name`. Raise `InputError` if `name` has a different entry."""
        if self._entries.setdefault(name, entry) != entry:
            raise InputError(f"{self.kind} {name!r} is already registered; choose another name")

    def find_name(self, name: str) -> str | None:
        """Return the registered name that equals `name` up to case and word separators."""
        if name in self:
            return name
        return next(
            (
                registered_name
                for registered_name in self
                if normalize_key(registered_name) == normalize_key(name)
            ),
            None,
        )

    def resolve(self, name: str) -> T:
        """Return the entry `name`, or import `name` if it has the form `module:name`.

        An import runs code, so `name` must come from the user and never from a data file.

        Raises:
            InputError: If `name` is neither registered nor an importable path.
        """
        if registered_name := self.find_name(name):
            return self[registered_name]
        if is_import_path(name):
            return self._import_entry(name)
        raise InputError(f"unknown {self.kind} {name[:100]!r}; {suggest_name(name, self)}")

    def _import_entry(self, import_path: str) -> T:
        with wrap_user_errors(import_path, self.kind):
            return import_object(import_path)

    def __getitem__(self, name: str) -> T:
        entry = self._entries[name]
        return self._import_entry(entry) if isinstance(entry, str) else entry

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
