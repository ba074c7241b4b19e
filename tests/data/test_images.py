"""Image files in the forms that people have them."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageFile

from datjax.data.domains import IMAGENET
from datjax.data.kinds.images import ImagePreprocessing
from datjax.data.kinds.images.decoding import decode
from datjax.errors import UserError
from datjax.support.former_rules import Former
from tests.layouts import write_image
from tests.sources import data_options

RGB = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
RAMP = np.arange(256).reshape(16, 16)
INK = np.eye(16, dtype=np.uint8)


@pytest.fixture
def save(tmp_path):
    def save(image, name, **settings):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.save(tmp_path / name, **settings)
        return tmp_path / name

    return save


def read(*paths, size=16, **settings):
    return decode(paths, data_options(image_size=size), paths[0], **settings)


def grey(levels):
    return np.dstack([levels] * 3)


@pytest.mark.parametrize("suffix", ["png", "bmp", "tif", "ppm", "webp"])
def test_lossless_formats_keep_every_pixel(save, suffix):
    assert_array_equal(read(save(RGB, f"a.{suffix}", lossless=True)).x[0], RGB)


def test_the_content_decides_the_format(save):
    assert_array_equal(read(save(RGB, "a.jpg", format="PNG")).x[0], RGB)


def test_grey_and_one_bit_images_fill_all_channels(save):
    x = read(save(np.uint8(RAMP), "grey.png"), save(INK > 0, "bit.png")).x
    assert_array_equal(x, [grey(RAMP), grey(255 * INK)])


def test_mixed_sizes_are_resized_by_pillow_and_remember_their_aspect(tmp_path):
    paths = [write_image(tmp_path / f"{w}.png", (w, h)) for w, h in [(40, 20), (5, 20), (1, 1)]]
    decoded = read(*paths)
    for path, pixels in zip(paths, decoded.x, strict=True):
        with Image.open(path) as image:
            assert_array_equal(pixels, image.resize((16, 16), Image.Resampling.BILINEAR))
    assert_array_equal(decoded.aspect, [2, 0.25, 1])


def test_the_centre_crop_keeps_224_of_256(tmp_path):
    path = write_image(tmp_path / "a.png", (256, 256))
    with Image.open(path) as image:
        expected = np.asarray(image)[16:240, 16:240]
    assert_array_equal(decode([path], data_options(center_crop=True), path).x[0], expected)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_orientation_is_undone(save, orientation, turns, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    upright = RGB.repeat(2, axis=1)
    decoded = read(save(upright, "a.png"), save(np.rot90(upright, turns), f"b.{suffix}", exif=exif))
    assert_array_equal(decoded.x[1], decoded.x[0])
    assert_array_equal(decoded.aspect, 2)


def test_a_real_photo_is_upright_in_four_orientations(real_data):
    decoded = read(*(real_data / "exif" / f"Landscape_{i}.jpg" for i in (1, 3, 6, 8)))
    upright = np.float64(decoded.x[0])
    assert np.abs(decoded.x - upright).mean((1, 2, 3)).max() < 2
    assert np.abs(upright[::-1, ::-1] - upright).mean() > 20
    assert_array_equal(decoded.aspect, 1.5)


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        (np.uint16(257 * RAMP), "png"),
        (np.uint16(257 * RAMP), "tif"),
        (np.uint16(257 * RAMP), "pgm"),
        ((257 * RAMP).astype(">u2"), "tif"),
        (np.uint16(16 * RAMP), "png"),
        (np.int32(8 * RAMP - 1000), "tif"),
        (np.float32(RAMP / 255), "tif"),
    ],
    ids=["16-bit png", "16-bit tiff", "16-bit pgm", "big-endian", "12-bit", "signed", "float"],
)
def test_deep_images_are_scaled_and_not_clipped(save, values, suffix):
    decoded = read(save(values, f"a.{suffix}"))
    assert_array_equal(decoded.x[0], grey(RAMP))
    assert decoded.value_range == (values.min(), values.max())
    assert "16-bit and float images are scaled" in decoded.notes[0]


def test_deep_images_share_one_range_which_prediction_can_reuse(save):
    dark, bright = save(np.uint16(4 * RAMP), "a.png"), save(np.uint16(12 * RAMP), "b.png")
    both = read(dark, bright)
    assert_array_equal(both.x, [grey(np.round(RAMP / 3)), grey(RAMP)])
    assert_array_equal(read(dark, value_range=both.value_range).x[0], both.x[0])
    assert_array_equal(read(bright, value_range=(0, 1020)).x[0], grey(np.minimum(3 * RAMP, 255)))


def test_nan_and_infinity_do_not_set_the_range(save):
    values, expected = np.float32(RAMP), RAMP.copy()
    values[1, :2], expected[1, :2] = [np.nan, np.inf], [0, 255]
    assert_array_equal(read(save(values, "a.tif")).x[0], grey(expected))


@pytest.mark.parametrize("colours", [1, 3], ids=["LA", "RGBA"])
def test_a_black_drawing_on_nothing_lies_on_white(save, colours):
    drawing = np.dstack([0 * INK] * colours + [np.uint8(RAMP)])
    assert_array_equal(read(save(drawing, "a.png")).x[0], grey(255 - RAMP))


@pytest.mark.parametrize("suffix", ["png", "webp", "tif", "gif"])
@pytest.mark.parametrize(
    ("inks", "ground"), [((255, 255), 0), ((240, 100), 0), ((255, 0), 128), ((200, 0), 255)]
)
def test_the_ground_hides_no_part_of_a_drawing(save, suffix, inks, ground):
    strokes = inks[0] * INK + inks[1] * INK[::-1]
    is_drawn = (INK + INK[::-1]).astype(bool)
    path = save(np.dstack([grey(strokes), np.uint8(255 * is_drawn)]), f"a.{suffix}", lossless=True)
    assert_array_equal(read(path).x[0], grey(np.where(is_drawn, strokes, ground)))


def test_a_white_drawing_is_seen_by_every_way_in_unless_the_model_is_a_releases(save):
    drawing = np.dstack([grey(0 * INK + 255), np.uint8(RAMP)])
    ways = [save(drawing, "a.png"), drawing, Image.fromarray(drawing).convert("LA")]
    form = ImagePreprocessing(raw_shape=(16, 16, 3), pixels=IMAGENET)
    assert_array_equal(form.convert(ways), [grey(RAMP)] * 3)
    former = form.model_copy(update={"former_rules": (Former.LOSSY_IMAGES,)})
    assert former.convert(ways).min() == 255


def test_frames_bands_and_values_that_are_lost_are_told_by_every_way_in(save, tmp_path):
    frames = [Image.fromarray(RGB[::-1])]
    paths = [save(RGB, "a.gif", save_all=True, append_images=frames), tmp_path / "b.tif"]
    paths.append(save(np.uint16(20 * RAMP), "c.png"))
    tifffile.imwrite(paths[1], np.dstack([RGB, INK]), photometric="rgb", extrasamples=[0])
    form = ImagePreprocessing(raw_shape=(16, 16, 3), pixels=IMAGENET, value_range=(0, 1000))
    with pytest.warns(UserWarning) as warned:
        form.convert(paths)
    notes = [str(warning.message) for warning in warned]
    assert notes == list(read(*paths, value_range=(0, 1000)).notes[:3])
    assert "a.gif" in notes[0] and "b.tif" in notes[1] and "from 0 to 5100" in notes[2]


@pytest.mark.parametrize(
    "layout", [{"planarconfig": "separate", "compression": "zlib"}, {"extrasamples": [1]}]
)
def test_rare_layouts_of_colour_keep_their_low_bits(tmp_path, layout):
    colours = np.uint16(4 * grey(RAMP))
    halved = np.dstack([colours // 2, np.full_like(RAMP, 2**15, np.uint16)])
    is_clear = "extrasamples" in layout
    stored = halved if is_clear else np.moveaxis(colours, 2, 0)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", **layout)
    found = read(tmp_path / "a.tif")
    assert_allclose(found.value_range, (0, 1020), atol=0.1)
    assert_allclose(found.x[0] - found.x[0, 0, 0], grey(RAMP) / (2 if is_clear else 1), atol=1)


@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_a_palettes_hidden_colour_stays_hidden(save, suffix):
    image = Image.fromarray(INK)
    image.putpalette([255, 0, 255, 0, 0, 0])
    assert_array_equal(read(save(image, f"a.{suffix}", transparency=0)).x[0], grey(255 - 255 * INK))


def test_cmyk_keeps_its_colour(save):
    x = read(save(Image.new("CMYK", (16, 16), (0, 128, 255, 0)), "a.jpg")).x
    assert_allclose(x.mean((0, 1, 2)), [255, 127, 0], atol=2)


@pytest.mark.parametrize("suffix", ["gif", "tif"])
def test_the_first_frame_is_kept_with_a_warning(save, suffix):
    frames = {"save_all": True, "append_images": [Image.fromarray(255 - 255 * INK)]}
    decoded = read(save(255 * INK, f"film.{suffix}", **frames), save(INK, f"still.{suffix}"))
    assert_array_equal(decoded.x[0], grey(255 * INK))
    (note,) = decoded.notes
    assert "first frame is used of 1 animated" in note
    assert f"film.{suffix}" in note


def test_all_bad_files_are_listed_and_skipping_is_counted(save, tmp_path):
    good, cut, empty, gone = (save(RGB.repeat(8, 0), f"{name}.jpg") for name in "abcd")
    cut.write_bytes(cut.read_bytes()[:-200])
    empty.write_bytes(b"")
    gone.unlink()
    paths = [cut, good, empty, gone]
    listed = r"(?s)3 of 4.*b\.jpg.*truncated.*c\.jpg \(empty.*d\.jpg \(No such.*--skip-corrupt"
    with pytest.raises(UserError, match=listed):
        read(*paths)
    skipping = data_options(image_size=16, skip_corrupt=True)
    decoded = decode(paths, skipping, tmp_path)
    assert_array_equal(decoded.kept, [1])
    assert_array_equal(decoded.x, read(good).x)
    assert decoded.notes[0].startswith("Skipped 3 corrupt files")
    with pytest.raises(UserError, match="1 of 1 image"):
        decode([empty], skipping, tmp_path)

    assert len(read(cut, accept_truncated=True).x) == 1
    assert ImageFile.LOAD_TRUNCATED_IMAGES is False


@pytest.mark.filterwarnings("error")
def test_a_jpeg_of_100_megapixels_is_decoded_at_a_small_scale(save, monkeypatch):
    path = save(Image.new("L", (10_000, 10_000), 77), "a.jpg")
    sizes, load = [], ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda im: sizes.append(im.size) or load(im))
    assert_allclose(read(path).x, 77, atol=1)
    assert set(sizes) == {(1250, 1250)}


def test_an_image_over_pillows_limit_is_refused_by_its_header(save):
    path = save(RGB, "huge.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 14_000, 14_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"huge\.png.*196000000 pixels.*exceeds limit"):
        read(path)
