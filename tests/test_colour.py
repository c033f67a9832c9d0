import numpy as np
import pytest
import torch
from conftest import SMALL, shapes, trained

import anasyn
from anasyn import EABS, AnasynError, Atlas, Code, Latent, Tree
from anasyn.data.images import Shape
from anasyn.generators.likelihoods import FreeGain, Photo
from anasyn.specs import LikelihoodSpec
from anasyn.training import loop


def photographs(per_class, seed=0, side=12):
    """The shapes, with ink and paper of any two colours."""
    ink, labels = shapes(per_class, height=side, width=side, seed=seed)
    rng = np.random.default_rng(seed)
    paper = rng.uniform(0.3, 0.7, (len(ink), 3, 1, 1))
    contrast = rng.uniform(0.05, 0.3, paper.shape) * rng.choice([-1, 1], (len(ink), 1, 1, 1))
    return (paper + contrast * ink).astype(np.float32), labels


@pytest.mark.parametrize("kind", [FreeGain, Photo])
def test_the_gain_is_the_least_squares_one(kind):
    likelihood, rng = (
        kind(LikelihoodSpec(likelihood="photo"), Shape(3, 6, 5)),
        torch.Generator().manual_seed(0),
    )
    targets = likelihood.targets(torch.rand(90, generator=rng))
    drawing = torch.rand(likelihood.drawn.pixels, generator=rng)
    planes = targets.view(likelihood.planes, -1).T
    residuals = np.linalg.lstsq((drawing - 0.5)[:, None].numpy(), planes.numpy())[1]
    assert likelihood.fit(drawing, targets).errors == pytest.approx(residuals.sum(), rel=1e-2)


@pytest.mark.parametrize("name", ["eabs-photo", "atlas-photo"])
def test_brightness_contrast_and_polarity_cost_almost_nothing(name):
    model, (images, labels) = trained(name), shapes(4, seed=1)
    for lit in (1 - images, 0.3 + 0.6 * images):
        result = model.classify(lit)
        assert (result.labels == labels).all()
        assert np.abs(result.energies - model.classify(images).energies).min(1).max() < 4


@pytest.mark.parametrize(
    "config", [Atlas(updates=20, lens="subspace"), EABS(**SMALL, discriminative=False, warp=0)]
)
def test_photographs_get_the_photo_likelihood_by_themselves(config):
    model, (images, labels) = anasyn.fit(*photographs(15), config), photographs(10, seed=1)
    assert model.config.likelihood == "photo"
    assert (model.predict(images) == labels).mean() >= 0.95


@pytest.mark.parametrize("kind", [Tree, Code, Latent])
def test_every_method_trains_through_its_search_under_a_warp(kind, monkeypatch):
    monkeypatch.setattr(loop, "ROUND", 2)
    images, labels = photographs(10, side=16)
    model = anasyn.fit(images, labels, kind(updates=4, bank=8, attack_radius=0.1), progress=False)
    assert (model.config.likelihood, model.config.warp) == ("photo", 6)
    assert model.explain(images[:1])[0].reconstructions[0].picture.shape == (3, 16, 16)


def test_classes_that_differ_only_in_colour_keep_plain_pixels():
    images, _ = shapes(10, channels=3)
    images[::2, 0] = images[1::2, 2] = 0
    model = anasyn.fit(images, np.arange(40) % 2, Atlas(updates=0))
    assert model.config.likelihood == "pixels"
    assert (model.predict(images) == np.arange(40) % 2).all()


def test_a_photo_atlas_proves_radii_in_the_users_pixels():
    """Halving the contrast halves the radius, and the attacks come close without landing inside."""
    model = anasyn.fit(*photographs(15), Atlas(updates=20, lens="subspace"))
    images, labels = photographs(3, 1)
    dimmer = model.certify(0.5 + (images - 0.5) / 2) / model.certify(images)
    np.testing.assert_allclose(dimmer, 0.5, atol=0.03)
    for threat in ("l2:0.2", "linf:0.02"):
        (result,) = anasyn.evaluate(model, images, labels, [threat]).attacks
        assert (result.certificates <= result.distances).all()
        assert np.median(result.certificates / result.distances) > (0.6 if "l2" in threat else 0.2)


@pytest.mark.parametrize("name", ["eabs-photo", "atlas-photo"])
def test_a_blank_image_is_rejected_though_a_gain_of_zero_draws_it(name):
    assert trained(name).classify(np.full((1, 8, 10), 0.4)).rejected.all()


def test_there_is_no_radius_estimate_under_a_free_gain():
    with pytest.raises(AnasynError, match="free gain"):
        trained("eabs-photo").estimate_radius(shapes(1)[0])
