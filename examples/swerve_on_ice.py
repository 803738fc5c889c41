"""Optimize a swerve by gradient descent, on ice where braking cannot avoid a stalled car."""

import jax
import jax.numpy as jnp
import optax
from flax import struct

import sf3d_jax as sf3d

ROLLOUT_SECONDS = 6
KNOT_COUNT = 13
MU = 0.2
sf3d.tune()


class Plan(struct.PyTreeNode):
    """Open-loop steering for vehicle 0. Vehicle 1 applies full braking."""

    steering: jax.Array  # [knot]
    braking: float = 0.0
    period = 6

    def init(self, observation, key):
        return None

    def act(self, observation, memory, key):
        steering = jnp.interp(
            observation.time, jnp.linspace(0, ROLLOUT_SECONDS, KNOT_COUNT), self.steering
        )
        is_ego = observation.ego.index == 0
        return sf3d.Command(jnp.where(is_ego, -self.braking, -8.0), is_ego * steering), None


closure = sf3d.LaneClosure(traffic=sf3d.Traffic(vehicles=2, closing=0))
progress, speed = jnp.array([100.0, 145.0]), jnp.array([15.0, 0.0])
actors = sf3d.Actors.on_routes(closure.routes, 0, progress, speed, 1.5)
# Offset the stalled car to the left to break the symmetry of the steering gradient.
actors = actors.replace(position=actors.position + sf3d.Vec2(0.0, jnp.array([0.0, 0.2])))
scene = closure.scene(0).replace(actors=actors)
ice = sf3d.Condition.plane(MU)


def compute_risk(episode):
    # Mask steps after a collision: contact gradients are large and do not help to avoid it.
    lateral_speed = episode.state.motion.velocity.y
    return jnp.where(
        episode.outcome.valid, sf3d.risk(scene, episode.state).total + 0.005 * lateral_speed**2, 0.0
    )[0]


def compute_loss(plan):
    final_episode, risks = sf3d.rollout(
        scene, ice, plan, closure.task(), ROLLOUT_SECONDS, compute_risk
    )
    return risks.mean(), final_episode.outcome


def print_outcome(label, outcome):
    status = (
        "no failure" if outcome.valid[0] else sf3d.Failure(int(outcome.failure[0])).name.lower()
    )
    print(f"{label}: {status}, minimum time to collision {outcome.min_ttc[0]:.2f} s")


compute_loss_and_gradient = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))
plan = Plan(jnp.zeros(KNOT_COUNT))
adam = optax.adam(optax.cosine_decay_schedule(1e-3, 150))
print_outcome("Full braking", compute_loss_and_gradient(plan.replace(braking=8.0))[0][1])
optimizer_state = adam.init(plan.steering)
for _ in range(150):
    (_, outcome), gradient = compute_loss_and_gradient(plan)
    updates, optimizer_state = adam.update(gradient.steering, optimizer_state)
    plan = plan.replace(steering=plan.steering + updates)
print_outcome("Optimized swerve", outcome)
print("Steering at 0.5 s intervals:", plan.steering.round(3))
