"""ScenePilot adversary training and crash avoidability analysis."""
