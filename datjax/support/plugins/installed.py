"""Telling installed libraries from the user's own code."""

import functools
import importlib.util
import sys
import sysconfig
from pathlib import Path

LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
# Libraries even in a checkout, since a copy of one would have classes that datjax does not know.
SHARED = {"datjax", "jax", "jaxlib", "flax", "optax", "chex", "numpy"}
LIBRARIES = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[2]


def is_library_path(path: str) -> bool:
    """Return whether a file belongs to Python, to datjax or to an installed package."""
    location = Path(path)
    return (
        path.startswith("<frozen ")
        or bool(LIBRARY_FOLDERS & set(location.parts))
        or any(map(location.is_relative_to, LIBRARIES))
    )


def is_library(module: str) -> bool:
    """Return whether a module's name is a library's, without importing it."""
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or top in SHARED:
        return True
    try:
        spec = importlib.util.find_spec(top) if top != "__main__" else None
    except ValueError:  # it was made in memory
        return False
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return any(_is_installed(place) for place in places or () if place)


@functools.cache
def _is_installed(place: str) -> bool:
    """Return whether a module lies among libraries, or beside a package's metadata.

    `pip install --target` fills a folder of any name, and leaves its metadata there.
    """
    return is_library_path(place) or any(Path(place).parent.glob("*.dist-info"))
