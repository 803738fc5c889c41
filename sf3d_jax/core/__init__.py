"""Domain-independent utilities: arrays, geometry, configuration and storage."""
