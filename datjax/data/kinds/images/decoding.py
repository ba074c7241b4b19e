"""A list of image files, decoded once into a memory-mapped cache.

An entry is a file of raw pixels and an index. The index records the size and times of every image
and of the pixel file, and is written last. If any of that no longer holds, the entry is rebuilt.
"""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from PIL import Image

from datjax.data.copies import digest
from datjax.data.domains import DEEP_IMAGES, IMAGENET, DecodedFiles, DomainData, fingerprint
from datjax.data.kinds.images import formats, losses
from datjax.data.kinds.images.framing import Framing
from datjax.data.options import DataOptions
from datjax.errors import UserError
from datjax.support.files import Lock, replacing
from datjax.support.former_rules import Former
from datjax.support.messages import abbreviate_list, counted
from datjax.support.progress import counting

VERSION = 3  # of the entry's layout
CHUNK = 64  # images in memory at once
THREADS = min(8, os.cpu_count() or 1)

T = TypeVar("T")
Index = dict[str, np.ndarray]
Scaling = formats.Range | Literal["all", "robust", "each"]


@dataclass(frozen=True, eq=False)
class Decoded:
    """The contents of one entry of the cache."""

    x: np.ndarray  # uint8 [row, size, size, 3], memory-mapped and read-only
    kept: np.ndarray  # [row], an index into the paths; corrupt files have no row
    aspect: np.ndarray  # float32 [row]
    file_hashes: np.ndarray  # uint8 [row, 32]: SHA-256 of the file
    digests: np.ndarray  # uint64 [row], of the picture, however it was saved
    value_range: formats.Range | None  # black and white of the 16-bit and float images
    robust_ranges: np.ndarray  # [row, 2]: each such image's own, and NaN for any other
    notes: tuple[str, ...]


def decode_for_training(
    paths: Sequence[Path], options: DataOptions, origin: Path, accept_truncated: bool
) -> DecodedFiles:
    """Decode a data set's images. A run whose training images have another range does so again."""
    with_range = partial(decode, paths, options, origin, accept_truncated=accept_truncated)
    decoded = with_range()

    def relearn(rows: np.ndarray) -> dict[str, Any]:
        value_range = _joint_range(decoded.robust_ranges[rows])
        if value_range == decoded.value_range:
            return {}
        return {"x": with_range(value_range=value_range or "each").x, "value_range": value_range}

    def held_out_losses(known: np.ndarray, scored: np.ndarray) -> Iterator[str]:
        value_range = _joint_range(decoded.robust_ranges[known])
        if value_range != decoded.value_range:
            yield from losses.range_notes(decoded.robust_ranges[scored], value_range)

    make_data = partial(
        DomainData,
        x=decoded.x,
        pixels=IMAGENET,
        aspect=None if options.keep_aspect else decoded.aspect,
        value_range=decoded.value_range,
        digests=decoded.digests,
        relearn=relearn,
        losses=held_out_losses,
    )
    notes = decoded.notes + Framing.of(options).notes(decoded.aspect)
    return DecodedFiles(decoded.kept, decoded.file_hashes, notes, make_data)


def frame_arrays(data: DomainData, options: DataOptions) -> DomainData:
    """Return data whose grey or RGB arrays are resized as image files would be."""
    (count, height, width, _), size, framing = data.x.shape, options.image_size, Framing.of(options)
    folder = options.cache_root / "images"
    with _writing_cache(options):
        folder.mkdir(parents=True, exist_ok=True)
        _check_space(folder, count, size)
        with tempfile.TemporaryFile(dir=folder) as file:  # they may grow far beyond the memory
            x = np.memmap(file, np.uint8, "w+", shape=(count, size, size, 3))
    for row, pixels in enumerate(data.x):
        colour = np.broadcast_to(pixels, (height, width, 3))
        x[row] = formats.framed(Image.fromarray(colour), size, framing)
    aspect = np.full(count, width / height, np.float32)
    notes = data.notes + framing.notes(aspect)
    return replace(
        data, x=x, pixels=IMAGENET, aspect=None if options.keep_aspect else aspect, notes=notes
    )


@contextmanager
def _writing_cache(options: DataOptions) -> Iterator[None]:
    """Report a failure of the disk in the block as the cache's."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write the image cache in {options.cache_root}: {error}. "
            "Choose another folder with --cache-dir."
        ) from error


def _joint_range(ranges: np.ndarray) -> formats.Range | None:
    """Return black and white for images with these ranges, or None if all have 8 bits."""
    lows, highs = ranges[~np.isnan(ranges[:, 0])].T
    return formats.robust_range(lows, highs, formats.ODD_FILES) if len(lows) else None


def decode(
    paths: Sequence[Path],
    options: DataOptions,
    origin: Path,
    *,
    accept_truncated: bool = False,
    value_range: Scaling | None = None,
) -> Decoded:
    """Return the images at `paths`, in order, resized for evaluation.

    `origin` is the folder or file that lists them. Each origin has one entry for each choice of
    settings, so an edit replaces the old entry. `value_range` is black and white of deep images:
    a model's, that of `all` these files, the same without outliers (`robust`), or that of `each`.
    """
    size = options.image_size
    value_range = value_range or ("all" if options.learns_from_all else "robust")
    settings = (VERSION, origin.resolve(), size, Framing.of(options), accept_truncated, value_range)
    is_plain = Former.PLAIN_IMAGES in options.former_rules
    rules = is_plain, is_plain and options.skip_corrupt, Former.LOSSY_IMAGES in options.former_rules
    name = fingerprint(tuple(map(str, (*settings, rules))))[:24]
    entry = options.cache_root / "images" / name
    pixel_file, index_file = entry / "pixels", entry / "index.npz"
    stamp = fingerprint(tuple(f"{path.absolute()} {_stamp(path)}" for path in paths))
    with _writing_cache(options):
        entry.mkdir(parents=True, exist_ok=True)
        with Lock(entry / "lock"):
            index = _read_index(index_file, stamp, pixel_file)
            # A fault may have been the disk's and not the file's, so a refusal is never reused.
            if index is None or _is_refused(index, options):
                for stale in [index_file, pixel_file, *entry.glob(".*.partial")]:
                    stale.unlink(missing_ok=True)
                _check_space(entry, len(paths), size)
                with formats.reading(accept_truncated), replacing(pixel_file) as temporary:
                    index = _build(temporary, paths, options, value_range)
                index["stamps"] = np.array([stamp, _stamp(pixel_file)])
                with replacing(index_file) as temporary, temporary.open("wb") as file:
                    np.savez(file, allow_pickle=False, **index)
            if _is_refused(index, options):
                raise _refusal(paths, index)
            x = np.memmap(pixel_file, np.uint8, "r", shape=(len(index["kept"]), size, size, 3))
    return Decoded(
        x=x,
        kept=index["kept"],
        aspect=index["aspect"],
        file_hashes=index["file_hashes"],
        digests=index["digests"],
        robust_ranges=index["robust_ranges"],
        value_range=tuple(index["value_range"].tolist()) or None,
        notes=tuple(_notes(paths, index, value_range)),
    )


def _stamp(path: Path) -> str:
    """Return a text that changes with the file. Tools can restore its mtime, but not its ctime."""
    try:
        status = path.stat()
    except OSError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _read_index(path: Path, stamp: str, pixel_file: Path) -> Index | None:
    """Return an entry's index, or None if it is absent, damaged or out of date."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            index = dict(archive)
        return index if index["stamps"].tolist() == [stamp, _stamp(pixel_file)] else None
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        return None


def _check_space(folder: Path, count: int, size: int) -> None:
    needed, free = count * size * size * 3, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"Decoding {counted(count, 'image')} at {size}×{size} needs {needed / 1e6:,.0f} MB in "
            f"{folder.parent}, which has {free / 1e6:,.0f} MB free. Choose another folder with "
            "--cache-dir, or a smaller --image-size."
        )


def _build(
    pixel_file: Path, paths: Sequence[Path], options: DataOptions, scaling: Scaling
) -> Index:
    """Decode the images into `pixel_file`, and return the entry's index."""
    faults: dict[int, str] = {}
    is_plain = Former.PLAIN_IMAGES in options.former_rules

    def look(path: Path) -> formats.Survey:
        if is_plain and options.skip_corrupt:
            formats.require_plain(path)
        return formats.survey(path, options.former_rules)

    surveys = dict(_each(look, paths, range(len(paths)), faults, "Reading"))
    ranges = [survey.value_range for survey in surveys.values() if survey.value_range]
    value_range = None if isinstance(scaling, str) else scaling
    if ranges and scaling == "all":
        value_range = min(low for low, _ in ranges), max(high for _, high in ranges)
    if ranges and scaling == "robust":
        value_range = _joint_range(losses.tabulated(list(surveys.values()))["robust_ranges"])

    read = partial(
        formats.read,
        size=options.image_size,
        framing=Framing.of(options),
        value_range=value_range,
        rules=options.former_rules,
    )
    # Some damage shows only in decoding, so that goes on after a fault, and one refusal lists all.
    aspects, digests = {}, []
    with pixel_file.open("wb") as file:
        for i, picture in _each(read, paths, list(surveys), faults, "Decoding"):
            file.write(picture.pixels.tobytes())
            aspects[i] = picture.aspect
            digests.append(surveys[i].digest or digest(picture.pixels.tobytes()))
    file_hashes = b"".join(surveys[i].file_hash for i in aspects)
    return {
        "kept": np.array(list(aspects), np.int64),
        "aspect": np.array(list(aspects.values()), np.float32),
        "file_hashes": np.frombuffer(file_hashes, np.uint8).reshape(-1, 32),
        "digests": np.array(digests, np.uint64),
        **losses.tabulated([surveys[i] for i in aspects]),
        "value_range": np.array(value_range or (), np.float64),
        "corrupt": np.array(sorted(faults), np.int64),
        "faults": np.array([faults[i] for i in sorted(faults)], np.str_),
    }


def _each(
    function: Callable[[Path], T],
    paths: Sequence[Path],
    chosen: Sequence[int],
    faults: dict[int, str],
    verb: str,
) -> Iterable[tuple[int, T]]:
    """Yield the number and `function` of each chosen path, in order. Failures go into `faults`."""
    progress = counting(f"{verb} images", len(chosen), bar=len(chosen) > 4 * CHUNK)
    with ThreadPoolExecutor(THREADS) as pool, progress as on_files:
        for start in range(0, len(chosen), CHUNK):
            on_files(start)
            jobs = {i: pool.submit(function, paths[i]) for i in chosen[start : start + CHUNK]}
            for i, job in jobs.items():
                try:
                    result = job.result()
                except MemoryError:
                    raise
                except Exception as error:  # Pillow's readers fail in many ways on damaged files
                    faults[i] = formats.fault(error)
                else:
                    yield i, result


def _corrupt_files(paths: Sequence[Path], index: Index) -> list[str]:
    """Return each corrupt file's name with its fault."""
    return [f"{paths[i]} ({why})" for i, why in zip(index["corrupt"], index["faults"], strict=True)]


def _is_refused(index: Index, options: DataOptions) -> bool:
    """Return whether no image could be read, or some could not and may not be skipped."""
    return not len(index["kept"]) or (len(index["corrupt"]) > 0 and not options.skip_corrupt)


def _refusal(paths: Sequence[Path], index: Index) -> UserError:
    corrupt = _corrupt_files(paths, index)
    listed = abbreviate_list(corrupt, 20, "\n  ")
    remedy = ", or pass --skip-corrupt to leave them out" if len(index["kept"]) else ""
    return UserError(
        f"Cannot read {len(corrupt):,} of {counted(len(paths), 'image')}:\n  {listed}\n"
        f"Replace or remove such files{remedy}."
    )


def _notes(paths: Sequence[Path], index: Index, scaling: Scaling) -> Iterator[str]:
    """Yield warnings about files that were skipped, cut to one frame or rescaled."""
    if corrupt := _corrupt_files(paths, index):
        yield f"Skipped {counted(len(corrupt), 'corrupt file')}: {abbreviate_list(corrupt, 20)}."
    value_range = tuple(index["value_range"].tolist()) or None
    yield from losses.loss_notes([paths[i] for i in index["kept"]], index, value_range)
    if value_range:
        low, high = value_range
        note = f"{DEEP_IMAGES} are scaled so that {low:g} is black and {high:g} is white."
        own = " A model that holds domains out takes those two from its training domains."
        yield note + own if scaling == "robust" else note
