"""Where each case's archive is, and how it is packed and unpacked."""

import contextlib
import re
import sys
import tarfile
import zlib
from pathlib import Path

HERE = Path(__file__).resolve().parent
RELEASES = {
    1: "d895ec1",
    2: "65e0a7f",
    3: "fc9dbf4",
}  # the commit that wrote each format's archives
MADE_IN = Path("/tmp/datjax-stored")  # a study records the absolute paths of its inputs
# One small study of each format lies unpacked, for the tests that need any old file.
VISITS = {format: HERE / f"format{format}" / "visits" for format in (1, 2)}


def archive(format, name):
    return HERE / f"format{format}" / f"{name}.tar.xz"


def pack(folder, format, name):
    def anonymous(member):
        if Path(member.name).name in (".lock", "__pycache__"):  # a lock names its host
            return None
        member.uid = member.gid = member.mtime = 0
        member.uname = member.gname = ""
        return member

    archive(format, name).parent.mkdir(exist_ok=True)
    with tarfile.open(archive(format, name), "w:xz") as tar:
        tar.add(folder, ".", filter=anonymous)


def unpack(format, name, folder):
    """Unpack a case into `folder`, and make its studies name the inputs there."""
    with tarfile.open(archive(format, name)) as tar:
        # Python before 3.11.4 has no filters, and later versions warn unless one is chosen.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    for path in folder.glob("*/study.json"):
        content = path.read_bytes().replace(bytes(MADE_IN), bytes(folder.resolve()))
        path.write_bytes(_with_checksum(content))
    return folder


def _with_checksum(content):
    """The checksum is the CRC-32 of the file with zeros in its place. Format 1 has none."""
    blank = re.sub(rb"crc32:[0-9a-f]{8}", b"crc32:00000000", content, count=1)
    return blank.replace(b"crc32:00000000", b"crc32:%08x" % zlib.crc32(blank), 1)


@contextlib.contextmanager
def inside(folder, format):
    """Work in a case's folder. In format 1, a plug-in's neighbour had to be on Python's path."""
    before = list(sys.path)
    if format == 1:
        sys.path.insert(0, str(folder))
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        sys.path[:] = before
        sys.modules.pop("risk_gaps", None)
