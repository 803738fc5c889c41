"""ASAM OpenSCENARIO XML 1.0 to 1.3 reader: converts entities and storyboards to scripts."""
