"""`sf3d` with a stub PPO that compiles quickly. It kills itself at tile or update KILL_AT_CALL."""

import itertools
import os
import signal
import sys
from functools import wraps

import jax
import jax.numpy as jnp

from sf3d_jax.cli.main import app
from sf3d_jax.cluster.worker_pool import WorkerPool
from sf3d_jax.learn.metrics import UpdateMetrics
from sf3d_jax.learn.ppo import PPO, LearnerState, TrainState
from sf3d_jax.learn.transitions import RunnerState


def initialize_stub_state(ppo, key, parent=None):
    shapes = jax.eval_shape(
        lambda: ppo.networks["actor"].initialize_parameters(len(ppo.env.inputs.names), key)
    )
    weights = {"actor": jax.tree.map(jnp.zeros_like, shapes)}
    worlds = jnp.arange(ppo.worlds, dtype=float)
    runner = RunnerState(worlds, worlds[None], None, jnp.broadcast_to(key, worlds.shape))
    return TrainState(LearnerState(weights, {}, jnp.zeros(()), key), runner, None)


def update_stub_state(ppo, state, axis):
    """Add each world's index to its state, and report the sum over all worlds as the reward."""
    worlds = state.runner.env_state + state.runner.observation[0]
    state_sum = jax.lax.psum(worlds.sum(), axis)
    weights = jax.tree.map(lambda layer: layer + state_sum, state.learner.weights)
    state = TrainState(
        state.learner.replace(weights=weights), state.runner.replace(env_state=worlds), None
    )
    return state, jax.tree.map(jnp.asarray, UpdateMetrics(1, 1, {}, state_sum, {}, {"kl": 0.0}))


def inject_kill(function):
    call_indices = itertools.count()

    @wraps(function)
    def call_or_kill(*arguments, **keywords):
        if str(next(call_indices)) == os.environ.get("KILL_AT_CALL"):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **keywords)

    return call_or_kill


def initialize_faulty_pool(pool, *functions, initialize_pool=WorkerPool.__init__, **keywords):
    initialize_pool(pool, *map(inject_kill, functions), **keywords)


if __name__ == "__main__":
    if sys.argv[1] == "train":
        from sf3d_jax.workflows.train import distributed, run

        PPO.init = initialize_stub_state
        PPO.update = update_stub_state
        run.draw_learning_curves = lambda rows, file: None
        distributed.DistributedLearner._run_local_update = inject_kill(
            distributed.DistributedLearner._run_local_update
        )
    else:
        WorkerPool.__init__ = initialize_faulty_pool
    app(prog_name="sf3d")
