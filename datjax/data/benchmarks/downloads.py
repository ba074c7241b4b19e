"""Fetching and unpacking, so that a data set's folder is either complete or absent."""

import gzip
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from datjax.errors import UserError
from datjax.support.files import Lock

TIMEOUT = 30  # seconds of silence from the server
RETRIES = 5  # of one file, each from where it stopped
DAMAGED = (
    *(zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError),
    RuntimeError,  # a zip with a password, or with an unknown compression
    KeyError,  # a hard link to a file that the tar lacks
)


class Remote(NamedTuple):
    """A remote is one file to download."""

    name: str
    url: str
    page: str = ""  # of the authors, where the address is a copy that may go dead


def _files_under(prefix: str, *paths: str) -> tuple[Remote, ...]:
    """List files whose addresses share a prefix."""
    return tuple(Remote(path.rpartition("/")[2], prefix + path) for path in paths)


def _file_on_drive(name: str, identifier: str, page: str) -> tuple[Remote, ...]:
    """List one file on Google Drive."""
    return (Remote(name, f"https://drive.google.com/uc?id={identifier}", page),)


_LI = "https://dali-dl.github.io/project_iccv2017.html"
_VENKATESWARA = "https://www.hemanthdv.org/officeHomeDataset.html"

# By the name of the data set's folder.
REMOTES: dict[str, tuple[Remote, ...]] = {
    "MNIST": _files_under(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "train-images-idx3-ubyte.gz",
        "train-labels-idx1-ubyte.gz",
        "t10k-images-idx3-ubyte.gz",
        "t10k-labels-idx1-ubyte.gz",
    ),
    "PACS": _file_on_drive("PACS.zip", "1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd", _LI),
    "VLCS": _file_on_drive("VLCS.tar.gz", "1skwblH1_okBwxWxmRsp9_qi15hyPpxg8", _LI),
    "office_home": _file_on_drive(
        "office_home.zip", "1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC", _VENKATESWARA
    ),
    "domain_net": _files_under(
        "http://csr.bu.edu/ftp/visda/2019/multi-source/",
        "groundtruth/clipart.zip",
        "infograph.zip",
        "groundtruth/painting.zip",
        "quickdraw.zip",
        "real.zip",
        "sketch.zip",
    ),
    "terra_incognita": _files_under(
        "https://storage.googleapis.com/public-datasets-lila/caltechcameratraps/",
        "eccv_18_annotations.tar.gz",
        "eccv_18_all_images_sm.tar.gz",
    ),
    "bg_challenge": _files_under(
        "https://github.com/MadryLab/backgrounds_challenge/releases/download/data/",
        "backgrounds_challenge_data.tar.gz",
    ),
}


class BadDownload(Exception):
    """One file could not be fetched or unpacked. The caller adds its address and the remedy."""


def install(target: Path, build: Callable[[Path], Path]) -> Path:
    """Make the folder `target` whole, or not at all.

    `build` fills a scratch folder and returns it, or a folder in it, to become `target`.
    """
    scratch = target.with_name(f".{target.name}.partial")
    try:
        if _occupied(target):
            raise UserError(
                f"{target} exists but does not hold the whole data set. Move it away and try again."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        with Lock(scratch.with_suffix(".lock")):
            shutil.rmtree(scratch, ignore_errors=True)  # what a killed download left
            if not _occupied(target):  # by the process that held the lock
                scratch.mkdir()
                try:
                    build(scratch).rename(target)
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {error}. Choose another folder with --data-dir."
        ) from error
    return target


def _occupied(folder: Path) -> bool:
    return folder.exists() and any(folder.iterdir())


def fetch(remote: Remote, path: Path) -> None:
    """Download one file to `path`, or raise `BadDownload`."""
    import gdown

    try:
        gdown.download(remote.url, str(path), use_cookies=False, timeout=TIMEOUT, retries=RETRIES)
    except (OSError, gdown.exceptions.DownloadError) as error:  # requests' errors are OSErrors
        raise BadDownload(" ".join(str(error).split())) from error
    with path.open("rb") as file:
        if file.read(256).lstrip().startswith(b"<"):
            raise BadDownload("the server sent a web page in place of the file")


def unpack(archive: Path, folder: Path) -> None:
    """Unpack an archive, check its own checksums, and write nothing outside `folder`."""
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(folder)  # drops roots and `..` from names, and makes no links
        else:
            with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
                for member in tar:
                    _extract(tar, member, folder)
                while stream.read(2**20):  # gzip's checksum comes after the tar's end
                    pass
    except DAMAGED as error:
        raise BadDownload(f"the archive is incomplete or damaged ({error})") from error


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> None:
    """Unpack a folder or a file. No data set has symbolic links, so those are refused too."""
    member.name = member.name.lstrip("/")
    if not (member.isdir() or member.isfile() or member.islnk()):
        raise BadDownload(f"the archive is unsafe to unpack: {member.name!r} is no plain file")
    for name in (member.name, member.linkname):
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise BadDownload(f"the archive is unsafe to unpack: {name!r} leads out of it")
    if hasattr(tarfile, "data_filter"):
        tar.extract(member, folder, filter="data")
    else:  # as in Debian 12's Python 3.11.2, where the checks above are the only ones
        tar.extract(member, folder, set_attrs=False)
