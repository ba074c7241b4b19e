"""Free text: columns of a table, as tokens."""
