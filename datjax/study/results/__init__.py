"""What is read from a study's records: the chosen models, and studies taken together."""
