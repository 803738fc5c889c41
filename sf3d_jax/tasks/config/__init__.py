"""Settings that all tasks share: vehicles and road conditions."""
