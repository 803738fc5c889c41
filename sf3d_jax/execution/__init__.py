"""Batch execution on devices: backends, tiles, episode loops, validation, caches, provenance."""
