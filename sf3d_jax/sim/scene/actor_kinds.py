"""Actor types and their bounding box dimensions."""

ACTOR_DIMENSIONS = {  # length, width and height, in meters
    "car": (4.6, 1.85, 1.45),
    "van": (5.9, 2.0, 2.5),
    "truck": (12.0, 2.5, 3.6),
    "motorcycle": (2.2, 0.8, 1.5),
    "cyclist": (1.8, 0.6, 1.75),
    "pedestrian": (0.5, 0.5, 1.75),
    "cone": (0.4, 0.4, 0.75),
    "barrier": (0.5, 2.4, 1.0),
    "cargo": (1.2, 1.0, 0.6),
}
ACTOR_KINDS = tuple(ACTOR_DIMENSIONS)
