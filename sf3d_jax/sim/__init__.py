"""The traceable simulation core: physics, roads, scenes, scripts and rollouts. No file I/O."""
