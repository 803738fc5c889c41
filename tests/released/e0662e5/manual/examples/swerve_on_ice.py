"""Find a swerve by gradient descent. On this ice, braking cannot stop short of the stalled car."""

import jax
import jax.numpy as jnp
import optax
from flax import struct

import sf3d_jax as sf3d

SECONDS, KNOTS, MU = 6, 13, 0.2
sf3d.tune()


class Plan(struct.PyTreeNode):
    """Open-loop steering for vehicle 0. Vehicle 1 stands on its brakes."""

    steering: jax.Array  # [knot]
    braking: float = 0.0
    period = 6

    def init(self, observation, key):
        return None

    def act(self, observation, memory, key):
        steering = jnp.interp(observation.time, jnp.linspace(0, SECONDS, KNOTS), self.steering)
        ego = observation.ego.index == 0
        return sf3d.Command(jnp.where(ego, -self.braking, -8.0), ego * steering), None


closure = sf3d.LaneClosure(traffic=sf3d.Traffic(vehicles=2, closing=0))
progress, speed = jnp.array([100.0, 145.0]), jnp.array([15.0, 0.0])
actors = sf3d.Actors.on_routes(closure.routes, 0, progress, speed, 1.5)
# The stalled car stands a little to the left, or neither side would be the better one.
actors = actors.replace(position=actors.position + sf3d.Vec2(0.0, jnp.array([0.0, 0.2])))
scene, ice = closure.scene(0).replace(actors=actors), sf3d.Condition.plane(MU)


def risk(now):
    # Only until the crash, whose own gradient is large and says nothing about avoiding it.
    drift = now.state.motion.velocity.y
    return jnp.where(now.outcome.valid, sf3d.risk(scene, now.state).total + 0.005 * drift**2, 0.0)[
        0
    ]


def cost(plan):
    end, risks = sf3d.rollout(scene, ice, plan, closure.task(), SECONDS, risk)
    return risks.mean(), end.outcome


def report(label, outcome):
    fate = "no failure" if outcome.valid[0] else sf3d.Failure(int(outcome.failure[0])).name.lower()
    print(f"{label}: {fate}, least time to collision {outcome.min_ttc[0]:.2f} s")


descend = jax.jit(jax.value_and_grad(cost, has_aux=True))
plan, adam = Plan(jnp.zeros(KNOTS)), optax.adam(optax.cosine_decay_schedule(1e-3, 150))
report("Full braking", descend(plan.replace(braking=8.0))[0][1])
memory = adam.init(plan.steering)
for _ in range(150):
    (_, outcome), slope = descend(plan)
    change, memory = adam.update(slope.steering, memory)
    plan = plan.replace(steering=plan.steering + change)
report("The swerve", outcome)
print("Steering, each half second:", plan.steering.round(3))
