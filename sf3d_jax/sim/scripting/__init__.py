"""Scenario scripting: events whose triggers start actions inside the compiled rollout."""
