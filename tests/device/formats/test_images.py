import numpy as np
import pytest

from trt_deform import InputError
from trt_deform.formats import images

Image = pytest.importorskip("PIL.Image")
RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = RGB[..., 0]
FLOAT = np.dtype("float32")


def load(path, shape=(1, 3, 4, 6), dtype=FLOAT, **options):
    return images.Preprocessing(**options).load(path, shape, dtype)


def planes(pixels, white=255):
    return np.broadcast_to(np.atleast_3d(pixels) / white, (1, 4, 6, 3)).transpose(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (RGB, planes(RGB)),
        (np.dstack([RGB, GREY]), planes(RGB)),
        (GREY, planes(GREY)),
        (np.dstack([GREY, GREY // 2]), planes(GREY)),
        (GREY.astype(np.uint16) * 200, planes(GREY * 200.0, 65535)),
        (GREY > 127, planes(GREY > 127, 1)),
    ],
    ids=["rgb", "alpha", "grey", "grey-alpha", "16-bit", "1-bit"],
)
@pytest.mark.parametrize("suffix", [".PNG", ".tif"])
def test_pixel_formats(tmp_path, stored, expected, suffix):
    Image.fromarray(stored).save(tmp_path / f"a{suffix}")
    np.testing.assert_allclose(load(tmp_path / f"a{suffix}"), expected, atol=1e-6)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_allclose(load(tmp_path / "a.png"), planes(RGB), atol=1e-6)


def test_normalisation_layout_and_size(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(RGB).save(path)
    normalised = load(path, mean=(0, 0.5, 1), std=(2,), bgr=True)
    expected = planes((RGB[..., ::-1] / 255 - (0, 0.5, 1)) / 2, 1)
    np.testing.assert_allclose(normalised, expected, atol=1e-6)
    assert np.array_equal(load(path, (2, 4, 6, 3), np.dtype("uint8")), [RGB, RGB])
    assert load(path, (1, 1, 10, 7)).shape == (1, 1, 10, 7)


def test_refusals(tmp_path, monkeypatch):
    path = tmp_path / "a.png"
    Image.fromarray(RGB).save(path)
    with pytest.raises(InputError, match="needs 1 or 3 channels"):
        load(path, (1, 8, 5, 6))
    with pytest.raises(InputError, match="Cannot use the mean"):
        load(path, mean=(0, 0))
    with monkeypatch.context() as patch, pytest.raises(InputError, match="the limit is 20"):
        patch.setattr(images, "MAX_PIXELS", 20)
        load(path)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match="Cannot read the image"):
        load(path)


def test_float_and_inverted_tiffs_are_scaled(tmp_path):
    tifffile, path = pytest.importorskip("tifffile"), tmp_path / "a.tif"
    for stored, options in (
        (np.float32(GREY / 255), {}),
        (np.float32(GREY / 255), {"byteorder": ">"}),
        (GREY * np.uint16(257), {"byteorder": ">"}),
        (np.float32(1 - GREY / 255), {"photometric": "miniswhite"}),
        (~GREY * np.uint16(257), {"photometric": "miniswhite"}),
        (~GREY, {"photometric": "miniswhite"}),
        (np.dstack([GREY * np.uint16(257)] * 3), {}),
    ):
        tifffile.imwrite(path, stored, **options)
        np.testing.assert_allclose(load(path), planes(GREY), atol=1e-6)
        assert np.array_equal(images.frame(path), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (np.float32(GREY), "expected 0 to 1"),
        (np.float32(GREY / 255 - 0.5), "expected 0 to 1"),
        (np.float32(GREY * np.nan), "nan"),
        (np.uint32(GREY), "holds 32-bit integers"),
        (np.int32(GREY) << 20, "signed 32-bit"),
        (np.int16(GREY), "signed 16-bit"),
        (np.int8(GREY // 2), "signed 8-bit"),
        (np.float64(GREY), "a.tif"),
        (np.float32(RGB), "a.tif"),
    ],
)
def test_tiffs_with_no_known_white_are_refused(tmp_path, stored, message):
    colours = "rgb" if stored.ndim == 3 else "minisblack"
    pytest.importorskip("tifffile").imwrite(tmp_path / "a.tif", stored, photometric=colours)
    for read in (load, images.frame):
        with pytest.raises(InputError, match=message):
            read(tmp_path / "a.tif")


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1)])
def test_a_tiff_is_turned_once(tmp_path, mode, orientation, turns):
    image = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(6, 4)).convert(mode)
    image.save(tmp_path / "a.tif", tiffinfo={274: orientation})
    frame = images.frame(tmp_path / "a.tif")
    np.testing.assert_equal(frame, np.rot90(np.asarray(image.convert("RGB")), turns))
    assert images.upright_size(tmp_path / "a.tif") == frame.shape[:2]
