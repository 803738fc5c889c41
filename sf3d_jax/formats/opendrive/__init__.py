"""ASAM OpenDRIVE 1.4 to 1.8 reader: samples parametric road geometry into lanes.

Road coordinates: s along the plan-view reference line, t to its left in the banked plane.
"""

from sf3d_jax.formats.opendrive.reader import read_opendrive

__all__ = ["read_opendrive"]
