"""A patch that disables the early stop of finished worlds."""

from unittest import mock


def disable_early_stop(runner):
    """Return a context manager in which `runner` simulates every chunk."""
    advance_episodes = runner.advance_episodes
    return mock.patch.object(
        runner,
        "advance_episodes",
        lambda *args, **kwargs: advance_episodes(*args, **kwargs | {"stop_early": False}),
    )
