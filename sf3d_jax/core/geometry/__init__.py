"""Vectors, rotations, boxes and neighbor lists.

World axes: x and y span the map, z points up. Body axes: x forward, y left, z up.
Angles increase counterclockwise seen from above, so positive steering and yaw turn left.
"""
