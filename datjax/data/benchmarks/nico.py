"""NICO, animals against vehicles, in OoD-Bench's corrected split."""

import csv
from collections.abc import Iterable
from pathlib import Path

from datjax.data.domains import DomainData
from datjax.data.kinds.images import PUBLISHED_IMAGES
from datjax.data.listings.folders import Example, Listing, load_listing, named, walk
from datjax.data.options import DataOptions
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list, counted

DOMAINS = ("train1", "train2", "val", "test")
CLASSES = ("animal", "vehicle")
COUNTS = (1640, 1640, 400, 400)
SPLIT = Path(__file__).with_name("nico_split")
HOMEPAGE = "https://nico.thumedialab.com/"


def load(options: DataOptions, trial: int) -> DomainData:
    """Read NICO's images in the built-in split, or in one that lies beside them."""
    folder = locate(options.data_root)
    rows, notes = _read_split(SPLIT), []
    # OoD-Bench keeps the split beside the images.
    own = folder / "mixed_split_corrected"
    if own.is_dir() and (own_rows := _read_split(own)) != rows:
        rows = own_rows
        notes.append(
            f"The split in {own} is used. It is not OoD-Bench's corrected split, so results are "
            "not comparable with published ones."
        )

    files = {
        _path_key(path.relative_to(folder).parts): path
        for top in named(folder, *CLASSES)
        for path in walk(top)
    }
    if missing := ["/".join(parts) for _, parts in rows if _path_key(parts) not in files]:
        raise UserError(
            f"{folder} lacks {counted(len(missing), 'image')} of NICO's split: "
            f"{abbreviate_list(missing)}. Unpack all of NICO (not NICO++) there, from {HOMEPAGE}"
        )
    examples = [Example(files[_path_key(parts)], domain, parts[0]) for domain, parts in rows]
    listing = Listing(folder, DOMAINS, CLASSES, examples, PUBLISHED_IMAGES, tuple(notes))
    return load_listing(listing, options)


def locate(root: Path) -> Path:
    """Return NICO's folder under `root`, or say how to get it."""
    for folder in [*named(root, "NICO"), root]:
        if all(named(folder, name) for name in CLASSES):
            return folder
    raise UserError(
        f"nico is not in {root}, and cannot be downloaded automatically. Get NICO (not NICO++) "
        f"from {HOMEPAGE} and unpack it so that {root / 'NICO'} holds Animal and Vehicle, or name "
        "the place of your copy with --data-dir."
    )


def _read_split(folder: Path) -> list[tuple[str, tuple[str, ...]]]:
    """Return each row's domain, and the parts of its path: class, category, context and file."""
    rows = []
    for domain in DOMAINS:
        file = folder / f"env_{domain}.csv"
        try:
            lines = file.read_text(encoding="utf-8-sig").splitlines()
            for path, _category, _context, label in filter(None, csv.reader(lines)):
                if label not in CLASSES:
                    raise ValueError(f"{label!r} is neither animal nor vehicle")
                rows.append((domain, (label, *path.replace("\\", "/").split("/"))))
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot read {file}: {error}. Remove {folder} to use the built-in split."
            ) from error
    return rows


def _path_key(parts: Iterable[str]) -> tuple[str, ...]:
    """Return a key that is the same for each spelling of an image's path.

    Two such are Animal/bear/on snow/0.jpg and animal/images/bear/on_snow/0.jpg.
    """
    spelt = (part.casefold().replace("_", " ") for part in parts)
    return tuple(part for part in spelt if part != "images")
