"""Tests of the reward terms against the formulas in docs/reference/environment.md."""

from types import SimpleNamespace

import numpy as np
import pytest

from sf3d_jax.learn.rewards import (
    compute_headway_penalty,
    compute_safe_speed,
    compute_speed_reward,
    compute_speeding_penalty,
)


def build_context(speed, mu=1.0, gap=60.0, sector=0, closing_speed=0.0, joins=0.0, to_merge=0.0):
    def fill_sectors(value, default):
        return np.where(np.arange(6) == sector, value, default)

    nearest_neighbors = SimpleNamespace(
        gap=fill_sectors(gap, 60.0),
        speed=fill_sectors(-closing_speed, 0.0),
        joins=fill_sectors(joins, 0.0),
    )
    observation = SimpleNamespace(
        ego=SimpleNamespace(speed=speed),
        route=SimpleNamespace(to_merge=np.float32(to_merge), cruise_speed=None),
    )
    return SimpleNamespace(
        view=SimpleNamespace(nearest=nearest_neighbors, observation=observation),
        advance=speed,
        mu=mu,
    )


@pytest.mark.parametrize(
    ("term", "context", "expected"),
    [
        (compute_safe_speed, build_context(0), 17),
        (compute_safe_speed, build_context(0, mu=0.18), 11.118),
        (compute_speeding_penalty, build_context(17), 0),
        (compute_speeding_penalty, build_context(25.5), 0.5),
        (compute_speed_reward, build_context(20), 1),
        (compute_speed_reward, build_context(8.5), 0.5),
        (compute_speed_reward, build_context(11.2, mu=0.18), 1),
        (compute_speed_reward, build_context(6.6, gap=20), 1 - 3.4 / 17),
        (compute_speed_reward, build_context(0, gap=5), 1),
        (compute_headway_penalty, build_context(17, mu=0.05), 0),
        (compute_headway_penalty, build_context(10, gap=11), 0),
        (compute_headway_penalty, build_context(10, gap=5.5), 0.5),
        (compute_headway_penalty, build_context(10, gap=8.5, closing_speed=6), 0.5),
        (
            compute_headway_penalty,
            build_context(10, gap=8.5, closing_speed=6, mu=0.2),
            1 - 8.5 / (11 + 36 / 1.962),
        ),
        (compute_headway_penalty, build_context(10, gap=1, sector=1), 0),
        (compute_headway_penalty, build_context(10, gap=1, sector=3), 0),
        (compute_headway_penalty, build_context(10, gap=2.5, sector=2, joins=1, to_merge=20), 0.5),
    ],
)
def test_reward_term_matches_documented_formula(term, context, expected):
    np.testing.assert_allclose(term(context), expected, atol=1e-3)
