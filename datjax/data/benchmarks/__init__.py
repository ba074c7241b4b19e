"""The published data sets: where each comes from, and how it becomes domains."""
