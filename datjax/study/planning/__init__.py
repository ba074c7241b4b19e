"""From a request to the runs that it needs. Nothing here trains."""
