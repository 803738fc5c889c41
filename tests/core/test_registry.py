"""Name resolution and error messages of `Registry`."""

import math

import pytest

from sf3d_jax.core.registry import Registry
from sf3d_jax.errors import InputError


def test_entries_resolve_by_name_or_import_path():
    registry = Registry("constant", {"half-turn": "math:pi", "unused": "missing_module:value"})
    registry.register("zero", 0)
    assert list(registry) == ["half-turn", "unused", "zero"]
    assert "zero" not in registry.builtins
    assert registry.resolve("Half_Turn") == math.pi
    assert registry.resolve("math:e") == math.e
    assert registry.get("math:e") is None


def test_a_name_cannot_be_registered_with_a_different_entry():
    registry = Registry("constant", {"zero": 0})
    registry.register("zero", 0)
    with pytest.raises(InputError, match="constant 'zero' is already registered"):
        registry.register("zero", 1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("zeor", "unknown constant 'zeor'; did you mean 'zero'"),
        ("pi", "unknown constant 'pi'; known: zero"),
        ("math:zero", "constant 'math:zero': AttributeError"),
    ],
)
def test_errors_name_the_kind_and_the_cause(name, message):
    with pytest.raises(InputError, match=message):
        Registry("constant", {"zero": 0}).resolve(name)
