"""Host-side readers and writers of map, driving log and scenario files."""
