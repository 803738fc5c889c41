"""Behavior cloning from driving logs, as run by `sf3d clone`."""
