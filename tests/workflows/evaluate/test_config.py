import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sf3d_jax import InputError, Road, Vehicle
from sf3d_jax.tasks.config.evaluation import EvaluationConfig, load_config
from sf3d_jax.tasks.lane_closure.conditions import build_closure_condition

CANONICAL_YAML = """\
conditions: [mu0.3, puddle]
worlds: 10
protocol: paper
vehicle:
  mass: 2000
custom_conditions:
  puddle:
    patches:
      - {shape: disc, station: 60, radius: 2, mu: 0.1}
"""


@pytest.fixture
def load_document(tmp_path):
    def write_and_load(content, **overrides):
        path = tmp_path / "study.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path, **overrides)

    return write_and_load


@pytest.mark.parametrize(
    "document",
    [
        CANONICAL_YAML.replace("\n", "\r\n"),
        CANONICAL_YAML.encode("utf-8-sig"),
        CANONICAL_YAML.encode("utf-16"),
        "# My study\n---\n\n" + CANONICAL_YAML + "\n\nroad:\nseed: ~\n",
        CANONICAL_YAML.replace("worlds", "Worlds")
        .replace("paper", "Paper")
        .replace("shape: disc", "Shape: Disc"),
        CANONICAL_YAML.replace("custom_conditions", "custom-conditions"),
        CANONICAL_YAML.replace("[mu0.3, puddle]", "mu0.3, puddle"),
        CANONICAL_YAML.replace("[mu0.3, puddle]", "reference; mu0.3; puddle; mu0.3"),
        CANONICAL_YAML.replace("10", "010").replace("2000", "2e3").replace("0.1", "'0.1'"),
    ],
)
def test_a_config_in_lenient_syntax_equals_the_canonical_config(load_document, document):
    assert (
        load_document(document).to_resolved_dict()
        == load_document(CANONICAL_YAML).to_resolved_dict()
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wolrds: 3", "unknown key 'wolrds'; did you mean 'worlds'"),
        ("road: {lane_widht: 3}", "road: unknown key 'lane_widht'; did you mean 'lane_width'"),
        ("vehicle: {tire: {grip: 3}}", "vehicle.tire: unknown key 'grip'; known: "),
        ("worlds: 0", "worlds: should be greater than or equal to 1"),
        ("worlds: yes", "worlds: should be a valid integer"),
        ("worlds: 2.5", "worlds: should be a valid integer"),
        ("worlds: 1000000", "over the limit"),
        ("seed: 2147483640", "seed plus worlds"),
        ("duration: 1:30", "duration: should be a valid number"),
        ("worlds: 3\nworlds: 4", "line 2: duplicate key 'worlds'"),
        ("worlds: 3\nWorlds: 4", "duplicate key 'worlds'"),
        ("conditions: [mu0,3]", "unknown condition '3'"),
        ("conditions: []", "conditions: .*at least 1"),
        ("conditions: [[a]]", "conditions.0: should be a valid string"),
        ("custom_conditions: {ice: {mu: -1}}", "custom_conditions.ice.mu: should be greater"),
        ("custom_conditions: {ice: {mu: nan}}", "custom_conditions.ice.mu: should be a finite"),
        (
            "custom_conditions: {ice: {mu: .nan}}",
            "custom_conditions.ice.mu: should be a valid number",
        ),
        ("custom_conditions: {mu0.5: {mu: 0.1}}", "rename 'mu0.5'"),
        (
            "custom_conditions: {a: {patches: [{mu: 0.1}]}}",
            "requires a shape of band, rectangle, disc, lane or route",
        ),
        (
            "custom_conditions: {a: {patches: [{shape: disc, radius: 1, mu: 0.1}]}}",
            "requires either a station",
        ),
        ("traffic: {gap: [-3, 5]}", "gap must be positive, got -3 m"),
        ("traffic: {gap: [9, 5]}", r"expected \[low, high\] with low <= high"),
        ("traffic: {gap: '8,5'}", "decimal comma"),
        ("traffic:\n  headways: 1,5", "decimal comma"),
        ("vehicle:\n  mass: 1,500", "decimal comma"),
        ("traffic: {vehicles: 4, closing: 5}", "closing .* at most vehicles"),
        ("road: {finish: 100}", "merge_end .* must be less than finish"),
        ("road: {heading: 90}", "expected an angle in radians"),
        ("road: {curve: {radius: 100}}", r"end \(200\) .* at most 157"),
        ("vehicles: 4", "expected the nested form traffic: {vehicles: ...}"),
        ("vehicle: {tire.mu: 1}", "expected the nested form tire: {mu: ...}"),
        ("conditions: {ice: {mu: 0.1}}", "declare conditions in custom_conditions"),
        (
            "custom_conditions: {a: {patches: [{shape: band, mu: 0, start: 9, end: 2}]}}",
            "a.patches.0.band: end",
        ),
        ("road: {curve: {radius: 0}}", "radius must be at least"),
        ("road:\n\tfinish: 900", "line 2"),
        ("- worlds", "must be a mapping"),
        ("worlds: !!python/object/apply:os.getpid []", "line 1"),
        ("worlds: !!int ten", "line 1"),
        ("worlds: " + "[" * 5000, "nested more than 16"),
        ("a: &a [*a]", "more than 200,000 values"),
        ("#" * (1 << 20) + "\n", "at most 1 MiB"),
        ("# caf\xe9".encode("latin-1"), "save it as UTF-8"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_invalid_config_raises_a_one_line_error_with_the_file_and_cause(
    load_document, text, message
):
    with pytest.raises(InputError, match=f"^.*study.yaml: .*{message}") as error_info:
        load_document(text)
    assert "\n" not in str(error_info.value)


def test_overrides_replace_only_the_keys_that_they_set(load_document):
    config = load_document(CANONICAL_YAML, worlds=3, conditions="puddle", seed=None)
    assert (config.worlds, config.seed, config.protocol) == (3, 100_000, "paper")
    assert list(config.condition_configs) == ["reference", "puddle"]
    assert config.condition_configs["puddle"].patches[0].radius == 2
    assert config.build_lane_closure().vehicle.mass == 2000


def test_custom_conditions_are_appended_to_the_default_conditions(load_document):
    config = load_document("custom_conditions: {no: {mu: 0.2}}")
    assert list(config.condition_configs)[20:] == ["grade+3_mu0.18", "no"]


def test_resolved_config_round_trips_through_json(load_document):
    resolved_settings = load_document(CANONICAL_YAML).to_resolved_dict()
    assert load_document(json.dumps(resolved_settings)).to_resolved_dict() == resolved_settings


@pytest.mark.parametrize(
    "path",
    sorted((Path(__file__).parents[3] / "configs").glob("*.yaml")),
    ids=lambda path: path.name,
)
def test_the_example_configs_build(path):
    config = load_config(path)
    closure = config.build_lane_closure()
    assert all(
        len(build_closure_condition(condition_config, closure).patches.mu)
        for condition_config in config.condition_configs.values()
    )


NESTED_KEYS = ["mass", "tire", "gap", "curve", "radius", "patches", "shape", "mu", "origin"]
KEYS = st.sampled_from([*EvaluationConfig.model_fields, *NESTED_KEYS])
VALUES = (
    st.none() | st.sampled_from(["", "1", "-1", "nan", "disc", "1,2", "mu1"]) | st.text(max_size=4)
)


@given(
    st.dictionaries(
        KEYS,
        st.recursive(
            VALUES,
            lambda children: st.lists(children) | st.dictionaries(KEYS, children),
            max_leaves=6,
        ),
        max_size=2,
    )
)
def test_any_document_parses_or_raises_input_error(document):
    try:
        resolved_settings = EvaluationConfig.parse(document).to_resolved_dict()
    except InputError as error:
        assert len(str(error)) < 500
    else:
        assert resolved_settings["conditions"][0] == "reference"


def test_nested_override_preserves_the_other_keys_of_its_section(load_document):
    config = load_document("vehicle: {mass: 2000, length: 6}", vehicle={"mass": np.int64(2700)})
    vehicle = config.build_lane_closure().vehicle
    assert (vehicle.mass, vehicle.length) == (2700, 6)


def test_python_objects_are_accepted_as_settings():
    config = load_config(
        {"worlds": np.int64(3)}, vehicle=Vehicle(mass=np.full(12, 1600.0)), road=Road(finish=200)
    )
    assert (config.worlds, config.road.finish) == (3, 200)
    assert config.build_lane_closure().vehicle.mass[11] == 1600


def test_height_file_is_read_once_per_config_so_its_digest_matches_the_simulated_data(tmp_path):
    np.save(file := tmp_path / "hill.npy", np.full((2, 2), 3.0))
    grid = {"file": file, "x": 0, "y": 0, "spacing": 1}
    settings = {"custom_conditions": {"hill": {"heights": grid}}}
    config = load_config(settings)
    assert (config.condition_configs["hill"].heights.raster.nodes == 3).all()
    np.save(file, np.full((2, 2), 4.0))
    assert (config.condition_configs["hill"].heights.raster.nodes == 3).all()

    reloaded_config = load_config(settings)
    assert (reloaded_config.condition_configs["hill"].heights.raster.nodes == 4).all()
    assert reloaded_config == config
    assert reloaded_config.to_resolved_dict() == load_config(settings).to_resolved_dict()
