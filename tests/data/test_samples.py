"""What TIFF, PNG and EXIF declare about an image's values. The files are written byte by byte."""

import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from datjax.data.domains import IMAGENET
from datjax.data.kinds.images import ImagePreprocessing, formats
from datjax.data.kinds.images.decoding import decode
from datjax.support.former_rules import OF_READING, Former
from tests.image_files import directory, png, tiff
from tests.sources import data_options

RAMP = np.arange(256).reshape(16, 16)
COLOURS = np.dstack([RAMP, RAMP.T, 255 - RAMP])
HOLE = RAMP == 100
WHITE_IS_ZERO, NO_DATA = {262: [0]}, 42113


@pytest.fixture
def read(tmp_path):
    def read(*contents, **options):
        paths = [tmp_path / f"{i}.img" for i in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        return decode(paths, data_options(image_size=16, **options), tmp_path)

    return read


def holed(values, fill):
    values = np.asarray(values)
    return np.where(HOLE if values.ndim == 2 else HOLE[..., None], fill, values).astype(
        values.dtype
    )


FLOATS = np.float32(0.1 + 0.7 * RAMP / 255)
ALPHA = holed(np.full_like(RAMP, 65535), 0)
BLACK_HOLE, WHITE_HOLE = holed(RAMP, 0), holed(RAMP, 255)
CASES = {
    "no data among floats": (tiff(holed(FLOATS, -9999), {NO_DATA: "-9999"}), BLACK_HOLE),
    "no data that float32 rounds": (tiff(holed(FLOATS, -99.9), {NO_DATA: "-99.9"}), BLACK_HOLE),
    "no data at float32's limit": (
        tiff(holed(FLOATS, np.finfo("f4").min), {NO_DATA: "-3.40282e+38"}),
        BLACK_HOLE,
    ),
    "no data as NaN": (tiff(holed(FLOATS, np.nan), {NO_DATA: "nan"}), BLACK_HOLE),
    "no data that is no number": (tiff(FLOATS, {NO_DATA: "none"}), RAMP),
    "no data in 16 bits": (tiff(holed(np.uint16(RAMP), 65535), {NO_DATA: "65535"}), BLACK_HOLE),
    "no data, signed": (tiff(holed(np.int16(RAMP), -32768), {NO_DATA: "-32768"}), BLACK_HOLE),
    "no data in 8 bits": (tiff(np.uint8(RAMP), {NO_DATA: "100"}), BLACK_HOLE),
    "no data in colour": (
        tiff(holed(np.uint16(COLOURS), 65535), {NO_DATA: "65535"}),
        holed(COLOURS, 0),
    ),
    "white is zero in 8 bits": (tiff(np.uint8(RAMP), WHITE_IS_ZERO), 255 - RAMP),
    "white is zero in 16 bits": (tiff(np.uint16(9 * RAMP), WHITE_IS_ZERO), 255 - RAMP),
    "white is zero in floats": (tiff(FLOATS, WHITE_IS_ZERO), 255 - RAMP),
    "signed bytes": (tiff(np.int8(RAMP - 128)), RAMP),
    "unsigned 32 bits": (tiff(np.uint32(RAMP * 2**24)), RAMP),
    **{
        f"{np.dtype(kind)}, big-endian, deflate {deflate}": (
            tiff((7 * RAMP - 300 * (kind != "u2")).astype(kind), order=">", deflate=deflate),
            RAMP,
        )
        for kind in ("u2", "i2", "i4", "f4")
        for deflate in (False, True)
    },
    **{
        f"12 of 16 bits in colour, {how}": (tiff(np.uint16(16 * COLOURS), **how), COLOURS)
        for how in ({}, {"order": ">"}, {"deflate": True}, {"planes": True})
    },
    "a palette of 16 bits": (
        tiff(np.uint8(RAMP), {262: [3], 320: 257 * COLOURS.reshape(-1, 3).T.ravel()}),
        COLOURS,
    ),
    "a palette of 8 bits": (
        tiff(np.uint8(RAMP), {262: [3], 320: COLOURS.reshape(-1, 3).T.ravel()}),
        COLOURS,
    ),
    "premultiplied alpha": (
        tiff(np.uint8(np.dstack([BLACK_HOLE, ALPHA // 257])), {338: [1]}),
        WHITE_HOLE,
    ),
    "turned floats": (tiff(np.rot90(FLOATS), {274: [6]}), RAMP),
    **{
        f"16 bits in colour, orientation {number}": (
            tiff(np.uint16(16 * stored), {274: [number]}),
            COLOURS,
        )
        for number, stored in {
            2: COLOURS[:, ::-1],
            3: np.rot90(COLOURS, 2),
            4: COLOURS[::-1],
            5: COLOURS.swapaxes(0, 1),
            6: np.rot90(COLOURS),
            7: np.rot90(COLOURS, 2).swapaxes(0, 1),
            8: np.rot90(COLOURS, -1),
        }.items()
    },
    "PNG, 12 of 16 bits in colour": (png(16 * COLOURS), COLOURS),
    "PNG, significant bits": (png(256 * RAMP, sBIT=b"\x08"), RAMP),
    "PNG, a hidden grey": (png(holed(RAMP, 60_000), tRNS=struct.pack(">H", 60_000)), WHITE_HOLE),
    "PNG, a hidden grey of 4 bits": (
        png(RAMP % 16, 4, tRNS=struct.pack(">H", 2)),
        np.where(RAMP % 16 == 2, 255, RAMP % 16 * 17),
    ),
    "PNG, a hidden colour": (
        png(holed(COLOURS, 999), tRNS=struct.pack(">3H", 999, 999, 999)),
        holed(COLOURS, 255),
    ),
    "PNG, grey and alpha": (png(np.dstack([holed(4 * RAMP, 50_000), ALPHA])), WHITE_HOLE),
    "PNG, colour and alpha": (png(np.dstack([4 * COLOURS, ALPHA])), holed(COLOURS, 255)),
}


@pytest.mark.parametrize("case", CASES)
def test_values_mean_what_the_file_declares(case, read):
    content, expected = CASES[case]
    assert_array_equal(read(content).x[0], np.broadcast_to(np.atleast_3d(expected), (16, 16, 3)))


def test_no_data_in_one_file_spoils_no_other_and_may_fill_a_file(read):
    declared = {NO_DATA: "-9999"}
    files = tiff(FLOATS), tiff(holed(FLOATS, -9999), declared), tiff(0 * FLOATS - 9999, declared)
    decoded = read(*files)
    assert_allclose(decoded.value_range, [0.1, 0.8])
    assert_array_equal(decoded.x[..., 0], [RAMP, BLACK_HOLE, 0 * RAMP])
    assert read(*files, former_rules=tuple(Former)).value_range[0] == -9999


def test_a_model_reads_images_by_the_rules_that_it_trained_by(tmp_path):
    (path := tmp_path / "a.tif").write_bytes(tiff(np.uint16(RAMP), WHITE_IS_ZERO))
    for stored, expected in [({"former_rules": OF_READING}, RAMP), ({}, 255 - RAMP)]:
        form = ImagePreprocessing(raw_shape=(16, 16, 3), pixels=IMAGENET, **stored)
        for raw in form.read([path], warn=print).raw, form.convert(path):
            assert_array_equal(raw[0, ..., 0], expected)


def test_a_files_own_scale_and_offset_are_applied(read):
    items = '<Item name="OFFSET" role="offset">-10</Item><Item name="SCALE" role="scale">0.5</Item>'
    scaled = tiff(np.uint16(2 * RAMP + 20), {42112: f"<GDALMetadata>{items}</GDALMetadata>"})
    assert_array_equal(read(scaled, tiff(np.uint16(RAMP))).x[..., 0], [RAMP, RAMP])


def jpeg(folder, tags):
    exif = b"Exif\0\0II*\0\x08\0\0\0" + directory(tags, "<", 8) if isinstance(tags, dict) else tags
    Image.fromarray(np.uint8(np.rot90(RAMP))).save(folder / "a.jpg", quality=100, exif=exif)
    return (folder / "a.jpg").read_bytes()


@pytest.mark.parametrize(
    ("tags", "turns"),
    [
        ({274: [6], 282: "seventy-two", 296: [2]}, 0),
        ({274: [6], 282: "7", 296: [2]}, 0),
        ({274: [6], 256: "wide", 34665: "x"}, 0),
        ({274: "6"}, 0),
        ({274: "left"}, 1),
        (b"Exif\0\0no TIFF at all", 1),
    ],
)
def test_odd_exif_spoils_no_photo(tags, turns, read, tmp_path):
    assert_allclose(read(jpeg(tmp_path, tags)).x[0, ..., 0], np.rot90(RAMP, turns), atol=2)
    with formats.reading(False), formats._open(tmp_path / "a.jpg") as image:
        assert_allclose(formats.upright(image), np.rot90(RAMP, turns), atol=2)


def test_a_study_of_the_first_rules_skips_the_files_that_it_skipped(read, tmp_path):
    files = tiff(FLOATS), jpeg(tmp_path, {274: [6], 282: "seventy-two"}), tiff(np.nan * FLOATS)
    assert read(*files, skip_corrupt=True, former_rules=OF_READING).kept.tolist() == [0]
    assert read(*files, skip_corrupt=True).kept.tolist() == [0, 1, 2]


@pytest.mark.parametrize("suffix", ["jp2", "tga", "pcx", "sgi"])
def test_pillows_other_formats_are_read(suffix, read, tmp_path):
    Image.fromarray(np.uint8(COLOURS)).save(path := tmp_path / f"a.{suffix}")
    assert_array_equal(read(path.read_bytes()).x[0], COLOURS)
    assert "EPS" not in formats.readers()
