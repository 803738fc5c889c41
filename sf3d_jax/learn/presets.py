"""The built-in training presets, as mappings of recipe keys."""

from typing import Any

# The paper's fine-tuning surfaces: friction bands or uniform friction (mu >= 0.2), and hills.
_TERRAIN = {"band": 0.45, "whole_road": 0.25, "hills": 0.5}
_FINE_TUNING = {"parent": "l0", "steps": 20_000_000}
_PROPRIOCEPTIVE_INPUTS = {"wheel_slip": True, "last_action": True}

# The `ppo` defaults on a GPU, where a step of 128 worlds takes nearly as long as one of 2,048.
GPU_PPO_DEFAULTS = {"worlds": 2048, "horizon": 16, "minibatches": 16, "learning_rate": 0.002}
MIN_GPU_STEPS = 20_000_000  # decisions; a smaller budget would give those defaults too few updates

TRAINING_PRESETS: dict[str, dict[str, Any]] = {
    "l0": {},
    "l0c": _FINE_TUNING,
    "l0t": _FINE_TUNING | {"surfaces": _TERRAIN},
    "l1": _FINE_TUNING | {"surfaces": _TERRAIN, "inputs": {"preview": {}}},
    "l2": _FINE_TUNING
    | {"surfaces": _TERRAIN, "inputs": _PROPRIOCEPTIVE_INPUTS, "ppo": {"memory": 32}},
    "robust": {
        "parent": "l0",
        "steps": 60_000_000,
        "surfaces": {
            "band": 0.3,
            "lane_patch": 0.4,
            "whole_road": 0.15,
            "patch_mu": (0.05, 0.7),
            "road_mu": (0.15, 0.8),
            "hills": 0.3,
        },
        "inputs": _PROPRIOCEPTIVE_INPUTS | {"preview": {"distances": (0, 5, 10, 20, 30, 40, 60)}},
    },
    "town": {
        "parent": "l1",
        "steps": 2_000_000,
        "seconds": 12,
        "scenarios": {},
        "inputs": {"preview": {}, "rules": True},
        "ppo": {"worlds": 256, "horizon": 32, "epochs": 2, "minibatches": 16},
        "development_worlds": 0,
    },
    "goal": {
        "steps": 10_000_000,
        "scenes": {"vehicles": 16},
        "vehicle": {"top_speed": 15},
        "inputs": {"goal": {}, "period": 12},
        "ppo": {
            "worlds": 64,
            "horizon": 16,
            "epochs": 1,
            "minibatches": 16,
            "learning_rate": 0.002,
            "discount": 0.97,
            "trace_decay": 0.9,
            "widths": (128, 64),
            "critic_widths": (64, 64),
            "critic_encoder": {"members": (16, 16)},
        },
    },
}
