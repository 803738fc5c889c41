"""Python names that are also stored keys, compared with the literal keys of release e0662e5.

A failure after a rename means that existing files no longer load. Never edit an existing key here.
For a pytree field in a checkpoint, add an entry to `STORED_KEYS`; otherwise restore the name.
"""

import dataclasses
import re
from itertools import product
from typing import NamedTuple

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from sf3d_jax.control.features import FeatureConfig
from sf3d_jax.control.network import NeuralNetwork, SetEncoder
from sf3d_jax.control.policy import PolicyMemory
from sf3d_jax.control.policy_io import PolicyMetadata, SetEncoderConfig
from sf3d_jax.core.stored_keys import STORED_KEYS, format_program, get_stored_key
from sf3d_jax.execution.caches import CachedJit
from sf3d_jax.formats.properties import (
    ActorProperties,
    PerceptionProperty,
    SceneProperties,
    SignalProperty,
)
from sf3d_jax.formats.scene_archive import LaneMetadata, SceneArchiveHeader, TrackMetadata
from sf3d_jax.learn.development import DevelopmentScore as DevelopmentScore
from sf3d_jax.learn.goal_rewards import build_goal_rewards
from sf3d_jax.learn.ppo import PPO, TrainState
from sf3d_jax.learn.ppo_config import PPOConfig
from sf3d_jax.learn.procedural_worlds import TrainingSceneConfig
from sf3d_jax.learn.recipe import TrainingRecipe, load_recipe
from sf3d_jax.learn.rewards import build_default_rewards
from sf3d_jax.learn.scenario_worlds import ScenarioTrainingConfig
from sf3d_jax.learn.scene_pool import GoalMapConfig
from sf3d_jax.learn.surfaces import Surfaces
from sf3d_jax.learn.transitions import RunnerState
from sf3d_jax.metrics.statistics import IntervalEstimate
from sf3d_jax.sim.episode import Episode
from sf3d_jax.sim.physics.slip_control import SlipControl
from sf3d_jax.sim.physics.tire import LinearTire, MagicTire
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.road_points import Sight
from sf3d_jax.sim.road.weather import Water
from sf3d_jax.sim.scene.scene import Actors, Scene
from sf3d_jax.sim.scripting.setpoint import Delegation, PoseOverride, Setpoint, Shape
from sf3d_jax.sim.scripting.state import EventState
from sf3d_jax.sim.sensors import Sensor
from sf3d_jax.sim.task import Failure
from sf3d_jax.tasks.config.condition import (
    BandPatchConfig,
    ConditionConfig,
    DiscPatchConfig,
    LanePatchConfig,
    RectanglePatchConfig,
    RoutePatchConfig,
)
from sf3d_jax.tasks.config.evaluation import EvaluationConfig, SceneFileConfig
from sf3d_jax.tasks.config.height_grid import HeightGridConfig
from sf3d_jax.tasks.config.mixed_traffic import MixedTrafficConfig
from sf3d_jax.tasks.config.vehicle import VehicleSettings
from sf3d_jax.tasks.lane_closure.road import Curve, Road
from sf3d_jax.tasks.lane_closure.traffic import Traffic
from sf3d_jax.tasks.scenarios.distributions import Distribution
from sf3d_jax.workflows.adversary.checkpointing import ADVERSARY_CODEC
from sf3d_jax.workflows.adversary.curriculum import CurriculumConfig
from sf3d_jax.workflows.adversary.run import AdversarySettings
from sf3d_jax.workflows.adversary.start_sampling import sample_starts
from sf3d_jax.workflows.adversary.training import AdversaryTrainer
from sf3d_jax.workflows.benchmark.evaluation import BenchmarkResult, EvaluationTiming
from sf3d_jax.workflows.benchmark.training import TrainingTiming
from sf3d_jax.workflows.clone.run import CloneSettings
from sf3d_jax.workflows.clone.run import CrossValidationScore as CloneScore
from sf3d_jax.workflows.export.run import ExportResult
from sf3d_jax.workflows.generate.run import GenerationResult
from sf3d_jax.workflows.generate.sampling_design import SamplingDesign
from sf3d_jax.workflows.identify.fitting import FitSettings
from sf3d_jax.workflows.identify.results import Fit
from sf3d_jax.workflows.identify.results import ParameterEstimate as ParameterEstimate
from sf3d_jax.workflows.inspect import InspectionResult, SourceSummary
from sf3d_jax.workflows.library.suites import SuiteDiff
from sf3d_jax.workflows.library.sweep_factory import build_sweep
from sf3d_jax.workflows.library.writer import ScenarioLabels
from sf3d_jax.workflows.mine.run import MineSettings
from sf3d_jax.workflows.probes.brake import BrakeProbeResult
from sf3d_jax.workflows.probes.conditions import ConditionProbeResult
from sf3d_jax.workflows.probes.critical_friction import CriticalFriction
from sf3d_jax.workflows.probes.grip_sensitivity import GripSensitivityMap
from sf3d_jax.workflows.probes.handling import SkidpadProbeResult, StepSteerProbeResult
from sf3d_jax.workflows.probes.surface import SurfaceProbeResult
from sf3d_jax.workflows.probes.weather import WeatherProbeResult
from sf3d_jax.workflows.regression import RegressionResult, RerunResult
from sf3d_jax.workflows.replay.map_layer import CameraPath
from sf3d_jax.workflows.replay.payload import ConditionPayload, ReplayPayload
from sf3d_jax.workflows.replay.signals import SignalPayload
from sf3d_jax.workflows.results.cells import CellSummary
from sf3d_jax.workflows.search.estimators import ProbabilityEstimate
from sf3d_jax.workflows.search.settings import SearchSettings
from sf3d_jax.workflows.sweep.config import SweepConfig
from sf3d_jax.workflows.train.checkpoints import TRAINING_CODEC, TrainingProgress

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

# Keys of `--json`, summary.json, fit.json, metrics.csv, vehicle.yaml and the replay page.
RECORD_KEYS = {
    TrainingProgress: "update decisions seconds",
    DevelopmentScore: "surface agents success failure mean_speed failure_by_family",
    CloneScore: (
        "driver acceleration_error position_error collisions acceleration_over_clone "
        "position_over_clone"
    ),
    IntervalEstimate: "value low high seeds seed_low seed_high",
    CellSummary: (
        "controller condition worlds passage reference_passage delta delta_low delta_high "
        "passage_open passage_closing passage_others strict_success censored failed collided "
        "failures failures_before_passing low_ttc_share low_ttc_exposure high_drac_share "
        "excess_share mean_min_headway mean_friction_use mean_speed mean_passage_time min_mu "
        "touched log_error"
    ),
    EvaluationTiming: "controller vehicle_steps seconds vehicle_steps_per_second times_bullet",
    BenchmarkResult: (
        "device devices cores jax worlds conditions compile_seconds peak_memory_mb "
        "bullet_vehicle_steps_per_second evaluation training"
    ),
    TrainingTiming: "preset decisions_per_second network_passes_per_second share active",
    ParameterEstimate: "status start value error tied_to",
    Fit: (
        "vehicle friction parameters method start_loss loss steps open_loop_rms log warnings "
        "folder reused"
    ),
    ProbabilityEstimate: "value low high effective_sample_size runs failures doubts",
    SuiteDiff: "added removed changed newly_failing fixed still_failing shared",
    RerunResult: "id version controller result stored differences changed",
    RegressionResult: "suite baseline controller difference new_failures",
    ExportResult: "scenario road template controller parameters seed actors seconds left_out",
    SourceSummary: "name format lanes driving_length actors kinds ego duration x y z mu ignored",
    InspectionResult: "lanes actors ignored scenes lane_names variants",
    GenerationResult: (
        "library template controller method ids reused left_out verdicts failures road_caused "
        "levels riskiest seconds notes"
    ),
    CriticalFriction: "controller scene_seed critical_mu safe_mu",
    GripSensitivityMap: (
        "controller condition seconds worlds scaled_down left_out stations offsets sensitivity"
    ),
    StepSteerProbeResult: (
        "speed angle mu outcome steady_speed yaw_rate lateral_acceleration sideslip response_time "
        "overshoot"
    ),
    SkidpadProbeResult: "radius mu lateral_acceleration speed limit understeer_gradient",
    WeatherProbeResult: "surface water_mm speed slip mu factor hydroplaning_speed",
    BrakeProbeResult: "speed mu grade stop_distance stop_time holds d_stop_distance_d_mu",
    ConditionProbeResult: (
        "condition reaches_wheels mu_closing mu_open grade stop_distance exit_speed"
    ),
    SurfaceProbeResult: "z mu slope lane levels",
    ReplayPayload: (
        "title legend vehicle interval viewport acceleration_range colors length width "
        "camera_paths camera_path_indices signals conditions"
    ),
    ConditionPayload: (
        "name polygons heights outcomes failure_time passage_time event_time present x y heading "
        "station speed requested longitudinal_utilization lateral_utilization realized"
    ),
    SignalPayload: "points lights",
    CameraPath: "station x y level heading profile",
    Vehicle: (
        "mass roll_inertia pitch_inertia yaw_inertia length width height clearance centre_height "
        "front_axle rear_axle track wheel_radius wheel_inertia spring_rate damper_rate "
        "bump_travel bump_rate max_acceleration max_braking front_drive_share front_brake_share "
        "top_speed steering_lock steering_rate drag rolling_resistance tire abs traction_control "
        "bicycle"
    ),
    LinearTire: "slip_stiffness cornering_stiffness mu",
    MagicTire: (
        "slip_stiffness cornering_stiffness mu shape curvature load_sensitivity "
        "stiffness_saturation"
    ),
    SlipControl: "active reach least_slip",
}
# Keys of configs, manifests, library setups, policy and scene files, and exported properties.
SETTINGS_KEYS = {
    Curve: "radius start end",
    Road: (
        "lane_width treatment_start merge_start merge_end closure finish treatment_end transition "
        "curve origin heading"
    ),
    Traffic: "vehicles closing first gap open_speed closing_speed headways",
    ScenarioLabels: "source tags note parent",
    AdversarySettings: (
        "method budget seed score crash_reward choose_road lead cycles starts keep"
    ),
    SearchSettings: "estimate method budget batch rarest seed keep boundary",
    Distribution: "low high mean sd log values weights",
    Sight: "points spacing radius ahead neighbours",
    LaneMetadata: "name use successors rows",
    TrackMetadata: "name kind motion ego length width height goal via rows",
    SceneArchiveHeader: "format format_version name source_format ignored lanes edges tracks",
    PerceptionProperty: "range noise dropout occlusion",
    SignalProperty: "ahead green amber red phase dark",
    SceneProperties: "version origin seed water grade perception signals",
    ActorProperties: "kind cruise headway vehicle route",
    FitSettings: "vehicle friction fit hold method memory trials seed",
    Sensor: "distances mu_noise grade_noise delay range",
    FeatureConfig: "preview wheel_slip last_action weather rules goal period",
    CloneSettings: "folds seed inputs",
    MineSettings: (
        "ttc headway pet braking cornering departure smoothing hold pause clusters radius "
        "neighbours conditions worlds among scenarios"
    ),
    GoalMapConfig: "files development_files count casts trip",
    TrainingRecipe: (
        "preset seed steps parent seconds scenes maps scenarios surfaces vehicle inputs rewards "
        "ppo development_worlds"
    ),
    ScenarioTrainingConfig: "template parameters constraints count found share",
    TrainingSceneConfig: (
        "vehicles agents straight curved following stop_and_go lane_change merge"
    ),
    Surfaces: (
        "band lane_patch whole_road patch_mu road_mu hills steepest wet film fixed_speed rough "
        "roughest"
    ),
    SetEncoderConfig: "ego members",
    PolicyMetadata: (
        "format format_version inputs input_names widths memory encoder pedal_only made_by"
    ),
    PPOConfig: (
        "learning_rate discount trace_decay clip entropy_weight worlds horizon epochs minibatches "
        "widths critic_widths memory unroll encoder critic_encoder"
    ),
    SamplingDesign: "method count seed levels levels_of strength mutate step",
    HeightGridConfig: "file values x y spacing",
    BandPatchConfig: "mu water start end shape lane",
    RoutePatchConfig: "mu water start end shape vehicle width",
    LanePatchConfig: "mu water shape lanes",
    RectanglePatchConfig: "mu water x y station offset shape length width angle",
    DiscPatchConfig: "mu water x y station offset shape radius",
    ConditionConfig: (
        "mu grade water film rain drainage surface fixed_speed rough heights patches"
    ),
    SceneFileConfig: "file recorded trip first count ego others slots",
    EvaluationConfig: (
        "task scene controllers mixed conditions custom_conditions worlds seed protocol duration "
        "road traffic vehicle"
    ),
    SweepConfig: "template parameters constraints add controller vehicle duration",
    MixedTrafficConfig: "among share vehicles",
}
# Pytrees in checkpoints or program digests, with fields that the four states below omit.
OPTIONAL_FIELD_KEYS = {
    Episode: "state outcome controller_memory task_memory trail safety",
    TrainState: "learner fleet critic_memory",
    RunnerState: "env observation memory key",
    PolicyMemory: "last_action hidden",
    Setpoint: "progress drift side speed bearing paces steers hidden jumps pin lane delegation",
    PoseOverride: "held along point",
    Delegation: "pedals steering",
    EventState: "count began ended memory complete finished halted skipped",
    Actors: (
        "route progress position heading speed headway driver dynamic enters leaves goal track "
        "cruise kind"
    ),
    Scene: "routes actors vehicle key log script signals perception",
    Condition: (
        "heights height_gain slope friction mu patches water roughness sheet relief depths"
    ),
    Water: "surface film pools depths fixed_speed",
}


def combine_keys(*parts):
    """Return each concatenation of one whitespace-separated word from each of `parts`."""
    return " ".join(map("".join, product(*map(str.split, parts))))


def list_weight_keys(prefixes, layers):
    return combine_keys(prefixes, "['", layers, "']", "['bias'] ['kernel']")


def list_learner_keys(prefixes, layers):
    optimizers = ".optimiser['actor'][1] .optimiser['critic'][1]"
    trees = ".weights['actor'] .weights['critic'] " + combine_keys(optimizers, ".mu .nu")
    keys = [".key .progress", combine_keys(optimizers, ".count"), list_weight_keys(trees, layers)]
    return combine_keys(prefixes, " ".join(keys))


DENSE_LAYERS = "layer0 layer1 output"
ENCODER_LAYERS = "ego0 ego1 set0_0 set0_1 set1_0 set1_1"
# Checkpoint keys in the notation of `jax.tree_util.keystr`, relative to the state's `.fleet`.
COMMON_KEYS = [
    ".key .observation .env.active .env.key .env.last_action .env.over .env.time_limit",
    combine_keys(
        ".env.episode.outcome.",
        "complied distance failure failure_tick low_ttc_ticks min_mu min_ttc passage_tick "
        "scoring_ended valid_ticks",
    ),
    combine_keys(".env.episode.state.", "faulted present tick cursor.offset cursor.progress"),
    combine_keys(
        ".env.episode.state.cursor.nearest.", "curvature position.x position.y tangent.x tangent.y"
    ),
    combine_keys(".env.episode.state.motion.", "attitude.w steering_angle wheel_spin"),
    combine_keys(
        ".env.episode.state.motion.", "angular_velocity attitude.v position velocity", ".x .y .z"
    ),
]
SCRIPT_KEYS = [
    combine_keys(
        ".env.episode.state.story.intent.", "bearing drift hidden jumps paces progress steers"
    ),
    combine_keys(
        ".env.episode.state.story.intent.", "side. speed.", "begun duration end lead shape start"
    ),
    combine_keys(
        ".env.episode.state.story.",
        "runs[0]. runs[1]. runs[2]. stop.",
        "began complete count ended finished halted skipped",
    ),
    combine_keys(".env.episode.task_memory.", "front over"),
    combine_keys(".env.episode.task_memory.box.", "bottom half_length half_width top"),
    combine_keys(".env.episode.task_memory.box.", "centre heading slope velocity", ".x .y"),
    combine_keys(
        ".env.episode.task_memory.seen.", "impact_speed margin max_drac min_distance rss_ratio"
    ),
]
AGENT_MEMORY_KEYS = combine_keys(
    ".env.episode.controller_memory.", "tick members[0][0].acceleration members[0][0].steering"
)
TRAFFIC_MEMORY_KEYS = combine_keys(
    ".env.episode.controller_memory.members[1][0].", "acceleration steering"
)
LANE_CLOSURE_KEYS = [
    ".env.episode.task_memory",
    TRAFFIC_MEMORY_KEYS,
    combine_keys(".env.draw.", "closure family key road"),
    combine_keys(
        ".env.draw.actors.", "driver heading headway position.x position.y progress route speed"
    ),
    combine_keys(".env.draw.condition.", "height_gain mu slope.x slope.y"),
    combine_keys(".env.draw.condition.patches.", "edge is_disc mu"),
    combine_keys(".env.draw.condition.patches.", "axis centre half_size", ".x .y"),
    combine_keys(".env.draw.pacer.", "braking cycle fast phase slow"),
]
GOAL_KEYS = [".env.episode.task_memory .env.draw.cast .env.draw.key .env.draw.surface['mu']"]
SCENARIO_KEYS = [".env.draw[0] .env.draw[1]", TRAFFIC_MEMORY_KEYS, *SCRIPT_KEYS]
EPISODE_RECORD_KEYS = "crash_tick gain plan scores start"
ADVERSARY_KEYS = [
    ".stage .predictor.optimiser[0].count",
    combine_keys(".state.fleet", " ".join(COMMON_KEYS + SCRIPT_KEYS)),
    combine_keys(".state.fleet.env.draw. .played.", EPISODE_RECORD_KEYS),
    list_learner_keys(".state.learner", DENSE_LAYERS),
    list_learner_keys(combine_keys(".levels[", "0 1 2 3 4 5 6 7", "]"), DENSE_LAYERS),
    list_weight_keys(
        combine_keys(".predictor.", "weights slow optimiser[0].mu optimiser[0].nu"), DENSE_LAYERS
    ),
]


def test_records_keep_their_keys():
    for record_type, expected in RECORD_KEYS.items():
        names = [field.name for field in dataclasses.fields(record_type)]
        assert names == expected.split(), record_type


def test_settings_keep_their_keys():
    for settings_type, expected in SETTINGS_KEYS.items():
        assert list(settings_type.model_fields) == expected.split(), settings_type


def test_optional_pytree_fields_keep_their_stored_keys():
    for node_type, expected in OPTIONAL_FIELD_KEYS.items():
        keys = [
            get_stored_key(node_type, field.name)
            for field in dataclasses.fields(node_type)
            if field.metadata.get("pytree_node", True)
        ]
        assert keys == expected.split(), node_type


def test_enum_members_keep_their_names_and_values():
    failure_names = ["NONE", "OFF_ROAD", "INCURSION", "COLLISION", "ROLLOVER", "FAULT"]
    for enum_type, names in ((Failure, failure_names), (Shape, ["LINEAR", "CUBIC", "SINUSOIDAL"])):
        assert [(member.value, member.name) for member in enum_type] == list(enumerate(names))


def test_reward_terms_keep_their_keys():
    expected = "pace speeding off_route skidding crowding effort jerk failure"
    assert list(build_default_rewards()) == expected.split()
    expected = (
        "goal collision road_edge crash progress lane_keeping off_lane idle speeding vehicle_ttc "
        "edge_ttc jerk"
    )
    assert list(build_goal_rewards()) == expected.split()


def test_network_layers_keep_their_weight_keys():
    network = NeuralNetwork(4, (8, 8), 4, SetEncoder(((2, 3), (2, 3)), (4, 4), (4, 4)))
    weights = jax.eval_shape(lambda: network.initialize_parameters(16, jax.random.key(0)))
    biased_layers = f"{DENSE_LAYERS} {ENCODER_LAYERS} memory/hn memory/in memory/ir memory/iz"
    expected = combine_keys(biased_layers, "/bias /kernel").split()
    expected += ["memory/hr/kernel", "memory/hz/kernel", "recall/kernel"]
    assert sorted(flatten_dict(weights, sep="/")) == sorted(expected)


def test_library_fingerprints_hash_the_same_vehicle_keys():
    settings = VehicleSettings.parse({"tire": "pacejka", "abs": True})
    expected = (
        "model mass roll_inertia pitch_inertia yaw_inertia length width height clearance "
        "centre_height front_axle rear_axle track wheel_radius wheel_inertia spring_rate "
        "damper_rate bump_travel bump_rate max_acceleration max_braking front_drive_share "
        "front_brake_share top_speed steering_lock steering_rate drag rolling_resistance "
        "tire.model tire.slip_stiffness tire.cornering_stiffness tire.mu tire.shape tire.curvature "
        "tire.load_sensitivity tire.stiffness_saturation abs.active abs.reach abs.least_slip "
        "traction_control"
    )
    assert list(flatten_dict(settings.to_resolved_dict(), sep=".")) == expected.split()


@pytest.mark.parametrize(
    ("recipe_path", "layers", "task_keys"),
    [
        ("unfinished.yaml", DENSE_LAYERS, LANE_CLOSURE_KEYS),
        ("unfinished-town.yaml", DENSE_LAYERS, SCENARIO_KEYS),
        ("unfinished-goal.yaml", f"{DENSE_LAYERS} {ENCODER_LAYERS}", GOAL_KEYS),
    ],
    ids=["lane_closure", "scenarios", "goal"],
)
def test_training_checkpoints_keep_their_keys(recipe_path, layers, task_keys):
    state = jax.eval_shape(PPO.init, load_recipe(recipe_path).algorithm(), jax.random.key(0))
    runner_keys = combine_keys(".fleet", " ".join([*COMMON_KEYS, AGENT_MEMORY_KEYS, *task_keys]))
    paths = f"{runner_keys} {list_learner_keys('.learner', layers)}".split()
    expected = ["-".join(re.findall(r"\w+", path)) for path in paths]
    assert sorted(TRAINING_CODEC.flatten_state(state)) == sorted(expected)


def test_adversary_checkpoints_keep_their_keys(monkeypatch):
    def create_zeros(program, *arguments):
        shapes = program.get_jit(*arguments).eval_shape(*arguments)
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), shapes)

    changes = {"parameters": {"others": "on_tires"}, "add": ["adversary"]}
    sweep = build_sweep("following", changes, (), None)
    monkeypatch.setattr(CachedJit, "__call__", create_zeros)
    trainer = AdversaryTrainer(
        sweep, sample_starts(sweep.space, 4, 1, 0), np.arange(4), CurriculumConfig()
    )
    expected = " ".join(ADVERSARY_KEYS).split()
    assert sorted(ADVERSARY_CODEC.flatten_state(trainer.initial_state)) == sorted(expected)


def test_a_stored_key_entry_hides_a_rename_from_checkpoints_and_program_digests(monkeypatch):
    class OriginalMemory(NamedTuple):
        trail: jax.Array

    class RenamedMemory(NamedTuple):
        history: jax.Array

    def decide_before_rename(speed):
        return {"memory": OriginalMemory(speed + 1)}, None, speed * 2

    def decide_after_rename(speed):
        return {"memory": RenamedMemory(speed + 1)}, None, speed * 2

    monkeypatch.setitem(STORED_KEYS, ("RenamedMemory", "history"), "trail")
    assert TRAINING_CODEC.flatten_state(decide_after_rename(3)) == {"0-memory-trail": 4, "2": 6}
    assert ADVERSARY_CODEC.flatten_state(decide_after_rename(3)) == {
        "[0]['memory'].trail": 4,
        "[2]": 6,
    }
    program = format_program(jax.jit(decide_after_rename).lower(1.0), "jit_decide_before_rename")
    assert program == jax.jit(decide_before_rename).lower(1.0).as_text()
