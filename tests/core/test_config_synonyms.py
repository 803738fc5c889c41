"""Hints for config keys that other libraries name differently."""

import pytest

from sf3d_jax import InputError, load_recipe


@pytest.mark.parametrize(
    ("synonym", "expected_key"),
    [("gamma", "discount"), ("GAE-Lambda", "trace_decay"), ("num_envs", "worlds")],
)
def test_a_synonym_is_rejected_with_the_expected_key(synonym, expected_key):
    with pytest.raises(InputError, match=f"unknown key '{synonym}'; did you mean '{expected_key}'"):
        load_recipe("l0", ppo={synonym: 1})


def test_a_key_of_another_section_is_not_suggested():
    with pytest.raises(InputError, match="unknown key 'gamma'") as error:
        load_recipe("l0", surfaces={"gamma": 1})
    assert "discount" not in str(error.value)
