"""Identification of vehicle parameters and road friction from driving logs.

See docs/concepts/vehicle-model.md.
"""
