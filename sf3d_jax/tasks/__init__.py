"""Task definitions, which build the scenes, conditions and success criteria of a sweep."""
