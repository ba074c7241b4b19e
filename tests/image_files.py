"""TIFF and PNG files of 16×16 pixels, written byte by byte."""

import struct
import zlib

import numpy as np


def directory(tags, order, start):
    """Of a TIFF or EXIF, to stand at the byte `start`."""
    entries, heap = b"", b""
    for tag, value in sorted(tags.items()):
        is_text = isinstance(value, str)
        raw = value.encode() + b"\0" if is_text else struct.pack(f"{order}{len(value)}H", *value)
        entries += struct.pack(f"{order}HHI", tag, 2 if is_text else 3, len(value) + is_text)
        place = struct.pack(f"{order}I", start + 6 + 12 * len(tags) + len(heap))
        entries += raw.ljust(4, b"\0") if len(raw) <= 4 else place
        heap += raw * (len(raw) > 4)
    return struct.pack(f"{order}H", len(tags)) + entries + bytes(4) + heap


def tiff(values, tags=(), order="<", deflate=False, planes=False):
    values = np.atleast_3d(values)
    bands, stored = values.shape[2], values.astype(values.dtype.newbyteorder(order))
    strips = [part.tobytes() for part in (np.moveaxis(stored, 2, 0) if planes else [stored])]
    strips = list(map(zlib.compress, strips)) if deflate else strips
    sizes = list(map(len, strips))
    usual = {256: [16], 257: [16], 258: [8 * values.itemsize] * bands, 259: [8 if deflate else 1]}
    usual |= {262: [1 + (bands > 2)], 273: np.cumsum([8, *sizes[:-1]]), 277: [bands], 279: sizes}
    usual |= {284: [1 + planes], 339: [1 + "uif".index(values.dtype.kind)] * bands}
    head = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8 + sum(sizes))
    return head + b"".join(strips) + directory(usual | dict(tags), order, 8 + sum(sizes))


def png(values, bits=16, **chunks):
    def chunk(name, content):
        body = name.encode() + content
        return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))

    values = np.atleast_3d(values)
    rows = values.astype(">u2") if bits == 16 else np.uint8(values[:, ::2] << 4 | values[:, 1::2])
    header = struct.pack(">IIBB3x", 16, 16, bits, [0, 4, 2, 6][values.shape[2] - 1])
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    parts = {"IHDR": header, **chunks, "IDAT": pixels, "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts, parts.values()))
