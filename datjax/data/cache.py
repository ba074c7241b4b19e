"""Where data sets and caches live unless the user says otherwise."""

import os
from pathlib import Path

import platformdirs


def default_cache_dir() -> Path:
    named = os.environ.get("DATJAX_CACHE_DIR")
    return Path(named).expanduser() if named else platformdirs.user_cache_path("datjax")


def default_data_dir() -> Path:
    named = os.environ.get("DATJAX_DATA_DIR")
    return Path(named).expanduser() if named else platformdirs.user_data_path("datjax") / "data"
