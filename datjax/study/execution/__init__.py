"""Carrying out a run: from its settings and its data to its job, its learner and its files."""
