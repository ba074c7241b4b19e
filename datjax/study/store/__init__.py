"""A study's folder: `study.json`, each run's records, and archives of them."""
