"""Configuration: the settings base class, YAML files and arithmetic expressions."""
