"""Carrying out a study's runs: in this process, by workers, or on a cluster."""
