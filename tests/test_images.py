import numpy as np
import pytest
import torch
from conftest import shapes, trained
from PIL import Image, ImageOps

from anasyn import AnasynError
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
        (GREY / 255 - 0.5, None, r"\[0, 1\]"),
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
        ("light-ink.png", lambda image: ink_on_nothing(image, 255, image)),
        ("dark-ink.png", lambda image: ink_on_nothing(image, 0, ImageOps.invert(image))),
    ],
)
def test_ordinary_files_read_like_clean_ones(name, change, tmp_path):
    image, options = change(Image.fromarray(GREY[0]))
    image.save(tmp_path / name, **options)
    torch.testing.assert_close(as_tensor(tmp_path / name, Shape(1, 6, 9)), EXPECTED[:1])


def test_bad_files_are_named(tmp_path):
    Image.fromarray(GREY[0]).save(tmp_path / "good.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:70])
    for name, message in [("cut.png", "cannot be read"), ("none.png", "does not exist")]:
        with pytest.raises(AnasynError, match=f"{name} {message}"):
            as_tensor([tmp_path / "good.png", tmp_path / name])
    with pytest.raises(AnasynError, match=r"good\.png is 6x9, but 8x10"):
        trained("abs").predict(tmp_path / "good.png")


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
