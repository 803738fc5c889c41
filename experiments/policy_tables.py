"""Print the policy tables of docs/benchmarks/paper-reproduction.md. Resumes in results/policies."""

import jax
import numpy as np

import sf3d_jax as sf3d
from sf3d_jax.control.policy_io import list_builtin_policies, read_policy_file
from sf3d_jax.control.registry import load_controller

WORLD_COUNT, FIRST_SEED, TILE_SIZE = 1024, 100_000, 64
CONDITIONS = ["mu0.18", "mu0.08", "mu0.05"]
STATIONS = np.array([20.0, 40.0])  # 20 m before the patch, and its edge

sf3d.tune()
# Use a single vehicle: in traffic, a policy without preview also slows behind its leaders.
closure = sf3d.LaneClosure(traffic=sf3d.Traffic(vehicles=1, closing=1, first=(-120, -60)))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
    print(flush=True)


def format_benchmark_row(results: sf3d.Results, name: str) -> list[str]:
    reference_cell = results.cell("reference", name)
    changes = (f"{results.cell(condition, name).delta:+.3f}" for condition in CONDITIONS)
    passage_time = f"{reference_cell.mean_passage_time:.1f}"
    icy_cell = results.cell("mu0.18", name)
    failure_rate = f"{sum(icy_cell.failures_before_passing.values()):.3f}"
    return [f"`{name}`", f"{reference_cell.passage:.3f}", passage_time, *changes, failure_rate]


def format_development_row(name: str, scores: list[dict]) -> list[str]:
    failures = (f"{score['failure']:.3f}" for score in scores)
    return [name, f"{scores[0]['success']:.3f}", *failures]


@jax.jit
def compute_crossing_speeds(controller: sf3d.Controller, mu: float, seeds: jax.Array) -> jax.Array:
    """Return the speed `[world, station]` at which the front bumper reaches each station."""

    def record_motion(episode: sf3d.Episode) -> tuple[jax.Array, jax.Array]:
        motion = episode.state.motion
        return motion.position.x + closure.vehicle.length / 2, motion.velocity.x

    scene = closure.scene(seeds)
    road = closure.condition(mu)
    _, (x, speed) = sf3d.rollout(scene, road, controller, closure.task(), 30, record_motion)
    return jax.vmap(jax.numpy.interp, (None, 1, 1))(STATIONS, x[:, 0], speed[:, 0])


def format_speed_change_row(name: str) -> list[str]:
    controller = load_controller(name)
    seed_tiles = np.arange(WORLD_COUNT).reshape(-1, TILE_SIZE) + FIRST_SEED
    dry_speeds, icy_speeds = (
        np.concatenate([compute_crossing_speeds(controller, mu, seeds) for seeds in seed_tiles])
        for mu in (1.0, 0.18)
    )
    speed_changes = icy_speeds - dry_speeds
    changes = (
        f"{column.mean():+.1f} ({column.min():+.1f}, {column.max():+.1f})"
        for column in speed_changes.T
    )
    return [f"`{name}`", f"{dry_speeds[:, 1].mean():.1f}", *changes]


names = [name for name in list_builtin_policies() if not name.startswith("goal")]
results = sf3d.evaluate(
    controllers=["idm", *names], conditions=CONDITIONS, worlds=WORLD_COUNT, out="results/policies"
)
print_table(
    ["Controller", "Reference", "Time s", *CONDITIONS, "Failed at 0.18"],
    [format_benchmark_row(results, name) for name in ["idm", *names]],
)

preview_policies = [name for name in names if sf3d.load_policy(name).sensor]
print_table(
    ["Policy", "Dry, at the edge", "Change 20 m before", "Change at the edge"],
    [format_speed_change_row(name) for name in ["l0t-s0", *preview_policies]],
)

stored_scores = {name: read_policy_file(name)[1].made_by["development"] for name in names}
rows = [format_development_row(f"`{name}`", scores) for name, scores in stored_scores.items()]
for name in preview_policies:
    blind_scores = sf3d.develop(sf3d.load_policy(name).sensing(range=0))
    rows.append(format_development_row(f"`{name}`, blind", [vars(score) for score in blind_scores]))
print_table(["Policy", "Success", *(score["surface"] for score in stored_scores[names[0]])], rows)
