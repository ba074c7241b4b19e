"""MNIST's four idx files: finding, downloading and reading them."""

import functools
import gzip
import hashlib
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datjax.data.benchmarks import downloads
from datjax.data.domains import fingerprint
from datjax.data.listings.folders import named
from datjax.data.options import DataOptions
from datjax.errors import UserError

SIDE = 28
MIN_DIGITS = 6  # so that every domain of every variant has one

# Of the uncompressed bytes, since copies are often compressed again.
SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}


class Mnist(NamedTuple):
    """MNIST's images and labels, and a note if the copy is not the official one."""

    images: np.ndarray  # uint8 [n, 28, 28]: the training file's, then the test file's
    digits: np.ndarray  # uint8 [n]
    num_train: int
    fingerprint: str
    notes: tuple[str, ...]


def load(options: DataOptions) -> Mnist:
    """Read MNIST, and download it first if there is no copy."""
    root = options.data_root
    if options.data_dir is not None and not root.is_dir():
        raise UserError(
            f"There is no folder {root}. Check --data-dir, or make the folder and fetch MNIST "
            "into it with `datjax data download cmnist --data-dir FOLDER`."
        )
    files = tuple(_files(download(root)).values())
    return _read(files, tuple((file.stat().st_size, file.stat().st_ctime_ns) for file in files))


def download(root: Path) -> Path:
    """Return the folder under `root` with the four files, and fetch them if there is none."""
    if existing := _find(root):
        return existing
    target = root / "MNIST" / "raw"

    def build(scratch: Path) -> Path:
        for remote in downloads.REMOTES["MNIST"]:
            path = scratch / remote.name
            try:
                downloads.fetch(remote, path)
                if hashlib.sha256(_content(path)).hexdigest() != SHA256[path.stem]:
                    raise downloads.BadDownload("its checksum is not MNIST's")
            except (downloads.BadDownload, ValueError) as error:
                raise UserError(
                    f"Cannot download {remote.url}: {error}. Nothing was kept. Try again, or put "
                    f"MNIST's four files ({', '.join(SHA256)}; gzipped or not) in {target}."
                ) from error
        return scratch

    return downloads.install(target, build)


def _find(root: Path) -> Path | None:
    """Return the folder that holds MNIST, if any. Refuse one that has only some of the files."""
    # torchvision adds MNIST/raw to the folder it is given, and DomainBed's script gives it MNIST/.
    tops = [*named(root, "MNIST"), root]
    folders = [top / below for top in tops for below in ("", "raw", "MNIST/raw")]
    best = max(folders, key=lambda folder: len(_files(folder)))
    present = _files(best)
    if present and (missing := [name for name in SHA256 if name not in present]):
        raise UserError(
            f"{best} has only part of MNIST. Add {', '.join(missing)} (gzipped or not), or name "
            "an empty folder with --data-dir to download all four files."
        )
    return best if present else None


def _files(folder: Path) -> dict[str, Path]:
    """Return those of the four files that are in `folder`, by their official names."""
    return {
        name: folder / spelling
        for name in SHA256
        # Some copies are named train-images.idx3-ubyte. The last spelling found is used.
        for spelling in (name.replace("-idx", ".idx"), f"{name}.gz", name)
        if (folder / spelling).is_file()
    }


def _content(path: Path) -> bytes:
    """Return a file's bytes, decompressed if they are gzipped."""
    content = path.read_bytes()
    try:  # by content, since browsers may decompress a file and keep its name
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError("the file is incomplete or damaged") from error


def _parse(content: bytes, item_shape: tuple[int, ...]) -> np.ndarray:
    """Read an idx file: two zeros, the type (8 for bytes), the rank, the shape, and the values."""
    header = struct.Struct(f">HBB{1 + len(item_shape)}I")
    values = np.frombuffer(content, np.uint8)[header.size :]
    count, extra = divmod(len(values), int(np.prod(item_shape)))
    if extra or not content.startswith(header.pack(0, 8, 1 + len(item_shape), count, *item_shape)):
        raise ValueError("the file is incomplete, or not an idx file of MNIST's shape")
    return values.reshape(count, *item_shape)


@functools.lru_cache(maxsize=1)
def _read(files: tuple[Path, ...], _stamps: object) -> Mnist:
    """Read and check the four files. The result is kept until `_stamps` shows a change."""
    arrays, digests = [], []
    for file, item_shape in zip(files, [(SIDE, SIDE), ()] * 2, strict=True):
        try:
            content = _content(file)
            arrays.append(_parse(content, item_shape))
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot read {file}: {error}. Replace it, or remove all four files to have them "
                "downloaded."
            ) from error
        digests.append(hashlib.sha256(content).hexdigest())

    folder, images, labels = files[0].parent, arrays[::2], arrays[1::2]
    digits = np.concatenate(labels)
    counts = [len(part) for part in images]
    if counts != [len(part) for part in labels] or counts[0] < MIN_DIGITS or digits.max() > 9:
        raise UserError(
            f"The idx files in {folder} must have one label from 0 to 9 for each image, and at "
            f"least {MIN_DIGITS} training images. Replace them with MNIST's."
        )
    notes = []
    if digests != list(SHA256.values()):
        notes.append(
            f"The files in {folder} ({len(digits):,} images) are not the official MNIST, so "
            "results are not comparable with published ones."
        )
    return Mnist(
        np.concatenate(images), digits, counts[0], fingerprint(tuple(digests)), tuple(notes)
    )
