"""Image files, in folders or listed in a table, as uint8 arrays."""
