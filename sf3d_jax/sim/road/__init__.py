"""Road surfaces (height, friction, water) and route geometry."""
