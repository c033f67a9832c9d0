import struct

import numpy as np
import pytest
import torch
from conftest import shapes, trained
from PIL import Image, ImageOps

from anasyn import AnasynError
from anasyn.data import pictures
from anasyn.data.images import Shape, as_tensor, to_unit

COLOUR = np.random.default_rng(0).integers(0, 256, (2, 6, 9, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]
EXPECTED = torch.from_numpy(GREY[:, None] / 255).float()


@pytest.mark.parametrize(
    "images",
    [
        GREY,
        GREY / 255,
        GREY[..., None],
        GREY[:, None],
        list(GREY),
        torch.from_numpy(GREY),
        GREY[::-1].copy()[::-1],
        (GREY / 255).astype(">f4"),
        [Image.fromarray(image) for image in GREY],
    ],
)
def test_every_form_gives_the_same_images(images):
    torch.testing.assert_close(to_unit(as_tensor(images)), EXPECTED)


def test_colour_channels_first_or_last():
    assert as_tensor(COLOUR).equal(as_tensor(COLOUR.transpose(0, 3, 1, 2)))
    assert as_tensor(COLOUR).shape == (2, 3, 6, 9)


@pytest.mark.parametrize(
    ("images", "shape", "message"),
    [
        (GREY.astype(float), None, "Divide by 255"),
        (GREY / 255 - 0.5, None, r"\[0, 1\].*normalised"),
        (np.zeros((100, 60, 3)), Shape(3, 6, 9), "one colour image of another size"),
        (np.where(GREY > 99, np.nan, 0), None, "Image 0 contains NaN"),
        (np.where(GREY > 99, np.inf, 0), None, "inf"),
        (GREY.astype(int), None, "int64.*uint8"),
        (np.zeros((2, 3, 5, 3)), None, "first or last"),
        (COLOUR[0], None, "first or last"),
        (np.zeros((2, 54)), None, "NHW, NHWC or NCHW"),
        ([GREY[0], GREY[1, :3]], None, "same size"),
        (GREY[0], Shape(1, 6, 9), r"image\[None\]"),
        (GREY, Shape(1, 9, 6), "takes 9x6 grey images, but these are 6x9 grey"),
    ],
)
def test_bad_arrays(images, shape, message):
    with pytest.raises(AnasynError, match=message):
        as_tensor(images, shape)


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image.rotate(90, expand=True), {"exif": exif}


def ink_on_nothing(image, ink, opacity):
    return Image.merge("LA", [Image.new("L", image.size, ink), opacity]).convert("RGBA"), {}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("colour.BMP", lambda image: (image.convert("RGB"), {})),
        ("palette.png", lambda image: (image.convert("P"), {})),
        ("cmyk.tiff", lambda image: (image.convert("CMYK"), {})),
        ("deep.png", lambda image: (Image.fromarray(np.asarray(image, np.uint16) * 257), {})),
        ("float.tiff", lambda image: (Image.fromarray(np.asarray(image, np.float32) / 255), {})),
        ("turned.png", turned),
        ("turned.tiff", turned),
        ("plain.ppm", lambda image: (image.convert("RGB"), {})),
        ("lossless.webp", lambda image: (image, {"lossless": True})),
        ("light-ink.png", lambda image: ink_on_nothing(image, 255, image)),
        ("dark-ink.png", lambda image: ink_on_nothing(image, 0, ImageOps.invert(image))),
    ],
)
def test_ordinary_files_read_like_clean_ones(name, change, tmp_path):
    image, options = change(Image.fromarray(GREY[0]))
    image.save(tmp_path / name, **options)
    torch.testing.assert_close(to_unit(as_tensor(tmp_path / name)), EXPECTED[:1])


def grey_tiff(path, content, bits, photometric):
    """Two by two pixels, uncompressed."""
    tags = {256: 2, 257: 2, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 2, 279: len(content)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    head = b"II*\0" + struct.pack("<I", 8 + len(content))
    path.write_bytes(head + content + struct.pack("<H", len(tags)) + entries + bytes(4))
    return path


@pytest.mark.parametrize(
    ("content", "bits", "photometric"),
    [(bytes.fromhex("000555AAAFFF"), 12, 1), (struct.pack("<4H", 65535, 43690, 21845, 0), 16, 0)],
)
def test_a_tiff_is_read_as_its_tags_say(content, bits, photometric, tmp_path):
    image = as_tensor(grey_tiff(tmp_path / "a.tif", content, bits, photometric))
    np.testing.assert_allclose(image.flatten(), [0, 1 / 3, 2 / 3, 1], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "pixels", "pages", "message"),
    [
        ("a.png", GREY[0].astype(np.uint16) * 16, 1, "more than 12"),
        ("a.tif", GREY[0].astype(np.int32), 1, "32-bit"),
        ("a.tif", GREY[0], 2, "several pages"),
        ("a.gif", GREY[0], 2, "several pages"),
        ("a.png", np.zeros((70_000, 1), np.uint8), 1, "65,535 pixels a side"),
    ],
)
def test_a_picture_with_no_one_reading_is_refused(name, pixels, pages, message, tmp_path):
    more = {"save_all": True, "append_images": [Image.fromarray(GREY[1])]} if pages > 1 else {}
    Image.fromarray(pixels).save(tmp_path / name, **more)
    with pytest.raises(AnasynError, match=message):
        as_tensor(tmp_path / name)


def test_bad_files_are_named(tmp_path):
    Image.fromarray(GREY[0]).save(tmp_path / "good.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:70])
    for name, message in [("cut.png", "cannot be read"), ("none.png", "does not exist")]:
        with pytest.raises(AnasynError, match=f"{name} {message}"):
            as_tensor([tmp_path / "good.png", tmp_path / name])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_read_in_strips_is_the_photo_turned_and_resized(orientation, tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "STRIP_PIXELS", 900)
    exif = Image.Exif()
    exif[0x0112] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (70, 101, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "photo.jpg", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "photo.jpg"))
    expected = np.asarray(upright.resize((9, 6), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    np.testing.assert_array_equal(as_tensor(tmp_path / "photo.jpg", Shape(3, 6, 9))[0], expected)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(60, 40)] * 3, (40, 60)),
        ([(400, 300)] * 3, (24, 32)),
        ([(60, 60), (50, 50), (40, 40)], (32, 32)),
        ([(20, 20), (24, 24), (500, 500)], (24, 24)),
    ],
)
def test_the_default_size(sizes, expected):
    assert as_tensor([Image.new("RGB", size, "red") for size in sizes]).shape == (3, 3, *expected)


def test_a_picture_past_the_limit_is_refused_before_it_is_decoded(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 10000 10000 255 ")
    with pytest.raises(AnasynError, match=r"huge\.ppm is past the limit of 80 megapixels"):
        as_tensor(tmp_path / "huge.ppm")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: 255 * x, "another scale"),
        (lambda x: x * torch.nan, "NaN"),
        (lambda x: x[:, 0], r"\(N, 1, 8, 10\)"),
        (lambda x: x.numpy(), "use predict"),
    ],
)
def test_calling_a_model_on_bad_input(spoil, message):
    with pytest.raises(AnasynError, match=message):
        trained("abs")(spoil(torch.from_numpy(shapes(1)[0])))
