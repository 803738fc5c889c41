"""Event detection, clustering and scenario extraction from logs and rollouts."""
