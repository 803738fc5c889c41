"""The lane-closure task: its road, traffic, conditions and rules."""
