"""SceneFactory's goal-reaching task, and procedural maps for it."""
