"""Scenes, their dynamic state, and the state transition."""
