"""Vehicle dynamics as pure functions. `step.step` is the entry point."""
