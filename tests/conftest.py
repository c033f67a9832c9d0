import functools
import gc
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import anasyn
from anasyn import ABS, EABS, Atlas, Code, Latent, Tree
from anasyn.cli.app import main
from anasyn.robustness.presets import PRESETS

# Torch keeps a million objects alive, and the collector would spend a tenth of the run on them.
gc.set_threshold(50_000)

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
OLD = ROOT / "tests" / "models"
"""Files that earlier releases saved."""
NAMES = np.array(["bar", "dot", "frame", "post"])

SMALL = {"updates": 100, "latent_size": 3, "bank": 60, "learning_rate": 0.01, "augment": 0.5}
METHODS = {
    "abs": ABS(**SMALL, shortlist="all"),
    "abs-binary": ABS(**SMALL, binary=True, discriminative=True, attack_radius=0.2),
    "abs-paper": ABS.paper(**SMALL, steps=6),
    "eabs": EABS(**SMALL, attack_radius=0.5),
    "eabs-paper": EABS.paper(**SMALL, steps=6),
    "eabs-photo": EABS(**SMALL | {"bank": 1000}, likelihood="photo", warp=2, shortlist=2),
    "eabs-separate": EABS(**SMALL, shared_encoder=False, variances=True),
    "tree-beam": Tree(**SMALL, beam=2, splits="naive", attack="linf:0.05", attack_steps=2),
    "tree": Tree(**SMALL),
    "tree-many": Tree(**SMALL | {"latent_size": 5}, splits="naive", warp=2, smoothing=0.7),
    "code": Code(**SMALL, codebook="similar", decoding="hamming"),
    "latent": Latent(**SMALL | {"latent_size": 6, "bank": 400}),
    "atlas": Atlas(updates=30, lens="subspace"),
    "atlas-photo": Atlas(updates=30, likelihood="photo"),
    "atlas-shapes": Atlas(updates=120, lens="shapes", width=8, pooling="blend", radius_weight=1.0),
    "atlas-textures": Atlas(updates=120, lens="textures", width=16, light=True),
    "atlas-linear": Atlas(updates=30, lens="linear", light=True, radius=1.0),
}


def shapes(per_class=12, classes=4, channels=1, height=8, width=10, seed=0, noise=0.15):
    """Noisy pictures of up to four shapes, NCHW in [0, 1], and their names."""
    rng = np.random.default_rng(seed)
    targets = np.tile(np.arange(classes), per_class)
    ink = np.zeros((4, height, width))
    ink[0, height // 2 - 1 : height // 2 + 1] = 1
    ink[1, :3, :3] = 1
    ink[2, [0, -1]] = ink[2, :, [0, -1]] = 1
    ink[3, :, width // 2 - 1 : width // 2 + 1] = 1
    strength = rng.uniform(0.6, 1, (len(targets), channels, 1, 1))
    paper = rng.normal(0.1, noise, (len(targets), channels, height, width))
    return (ink[targets, None] * strength + paper).clip(0, 1).astype(np.float32), NAMES[targets]


def patterns(classes, each, seed=0):
    """Noisy 8x8 images, in which the bits of a class's number light patches."""
    labels = np.arange(classes * each) % classes
    bits = (torch.from_numpy(labels)[:, None] >> torch.arange(16)) % 2
    ink = bits.view(-1, 1, 4, 4).repeat_interleave(2, 2).repeat_interleave(2, 3)
    return (0.2 + 0.6 * ink + 0.05 * normal(*ink.shape, seed=seed)).clamp(0, 1), labels


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def write_pictures(folder, images, labels):
    """Grey images as PNG files, in a folder for each class."""
    files = [folder / label / f"{number}.png" for number, label in enumerate(labels)]
    for file, image in zip(files, images, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image[0]).astype(np.uint8)).save(file)
    return files


def examples_in(page, language):
    """The code blocks of the README or of a page of the manual."""
    text = (ROOT / page if page == "README.md" else ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@functools.cache
def trained(name):
    with pytest.MonkeyPatch.context() as patch:
        if name.endswith("-many"):  # with the parts that many classes get
            patch.setattr("anasyn.training.sizes.FEW_CLASSES", 3)
        return anasyn.fit(*shapes(), METHODS[name], progress=False)


def changed(model, **constants):
    """The same weights under other constants."""
    saved = model.saved()
    blueprint = replace(saved.blueprint, constants={**saved.blueprint.constants, **constants})
    return anasyn.Classifier(replace(saved, blueprint=blueprint), model.device)


@pytest.fixture(params=METHODS)
def model(request):
    """Every method in turn."""
    return trained(request.param)


@pytest.fixture
def brief_attacks(monkeypatch):
    """For tests of what is done with an attack's result, and not of its strength."""
    brief = replace(PRESETS["quick"], steps=6, rivals=2, restarts=0, queries=4)
    monkeypatch.setitem(PRESETS, "quick", brief)


@pytest.fixture
def shapes_file(tmp_path):
    path = tmp_path / "shapes.npz"
    (x_train, y_train), (x_test, y_test) = shapes(), shapes(3, seed=1)
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return path


@pytest.fixture
def run(capsys):
    """Run a command line, and return its exit code, stdout and stderr."""

    def command(*arguments):
        try:
            main([str(argument) for argument in arguments])
            code = 0
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return command


@pytest.fixture(scope="session")
def mnist():
    if not (SHARED / "mnist").is_dir():
        pytest.skip("MNIST is not beside the checkout")
    return anasyn.load_data(SHARED / "mnist")
