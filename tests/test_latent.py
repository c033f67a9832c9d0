from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import METHODS, SMALL, normal, shapes, trained

import anasyn
from anasyn import Latent
from anasyn.generators.priors import FittedPrior
from anasyn.generators.shared import class_means

IMAGES, LABELS = shapes(4, seed=1)


def test_the_means_are_the_thesis_simplex():
    expected = [[2 / 3, -1 / 3, -1 / 3, 0], [-1 / 3, 2 / 3, -1 / 3, 0], [-1 / 3, -1 / 3, 2 / 3, 0]]
    torch.testing.assert_close(class_means(3, 4, 2**0.5), torch.tensor(expected))


@pytest.mark.parametrize(("classes", "dimensions", "radius"), [(6, 3, 0.75), (200, 16, 0.9)])
def test_a_spherical_code_keeps_its_separation_on_a_small_sphere(classes, dimensions, radius):
    """The best for 6 points in 3 dimensions is the octahedron, at 0.707."""
    means = class_means(classes, dimensions, 1.0)
    assert torch.pdist(means).min() == pytest.approx(1, rel=1e-4)
    assert means.norm(dim=1).max() < radius


@pytest.mark.parametrize("regulariser", ["prior", "discriminator", "entropy"])
def test_each_regulariser_has_the_right_gradient_from_any_origin(regulariser):
    generator = trained("latent").with_search(regulariser=regulariser).pipeline.generator
    points = torch.randn(1, 9, 6, generator=torch.Generator().manual_seed(0)).requires_grad_()
    groups, targets = torch.tensor([1, 3]), torch.from_numpy(IMAGES[:9]).flatten(1)
    score = generator.energy(targets, groups)(points - generator.means[groups, None])
    torch.testing.assert_close(score.drawings[0], score.drawings[1])
    assert score.energies[0].allclose(score.energies[1]) == (regulariser != "prior")
    (expected,) = torch.autograd.grad(score.energies[0].sum(), points, retain_graph=True)
    torch.testing.assert_close(score.gradient()[0], expected[0], atol=1e-4, rtol=1e-3)


def test_the_number_of_descents_is_constant_and_the_encoder_is_not_needed():
    model = trained("latent")
    assert model.classify(IMAGES).searches.tolist() == [3] * len(IMAGES)
    alone = model.with_search(encoder=False, starts=1).classify(IMAGES)
    assert alone.searches.tolist() == [1] * len(IMAGES)
    assert (alone.labels == LABELS).all()


def test_the_search_overrules_an_encoder_that_is_wrong(monkeypatch):
    model = trained("latent").with_search()
    monkeypatch.setattr(
        model.pipeline.generator,
        "locate",
        lambda x: (model.pipeline.generator.means[[0] * len(x)], None),
    )
    assert (model.predict(IMAGES) == LABELS).all()


def test_the_thesis_model_answers_with_the_region_where_its_descent_ends():
    model = anasyn.fit(*shapes(), Latent.paper(**SMALL | {"latent_size": 4}), progress=False)
    blends = torch.from_numpy((IMAGES + np.roll(IMAGES, 1, axis=0)) / 2)
    found = model.pipeline.decision.search(model.pipeline.searcher, blends.flatten(1))
    (_, regions), generator = found.searched.nonzero().T, model.pipeline.generator
    ends = found.states[found.searched] + generator.means[regions]
    assert torch.cdist(ends, generator.means).argmin(1).equal(regions)
    assert model(blends).argmax(1).equal(regions)
    # With the means this close, descents cross from one region to another.
    generator.means /= 8
    model.pipeline.prepare()
    assert (model.predict(blends) != model.with_search(steps=0).predict(blends)).any()


def test_the_second_stage_is_the_gaussian_of_a_classes_latents():
    prior, mixing = FittedPrior(2, 3), torch.tensor([[2.0, 0, 0], [1, 0.5, 0], [0, 0, 0.3]])
    latents = normal(40_000, 3) @ mixing + 1
    prior.fit(1, latents, torch.full_like(latents, -10))
    truth = torch.distributions.MultivariateNormal(torch.ones(3), mixing.T @ mixing)
    standard = torch.distributions.MultivariateNormal(torch.zeros(3), torch.eye(3))
    points = latents[None, :9].repeat(2, 1, 1).requires_grad_()
    costs, gradient = prior.select(torch.tensor([0, 1]))(points)
    odds = truth.log_prob(points[1]) - standard.log_prob(points[0])
    torch.testing.assert_close(costs[0] - costs[1], odds, atol=0.1, rtol=0)
    assert costs.min() >= 0
    torch.testing.assert_close(gradient(), torch.autograd.grad(costs.sum(), points)[0])


def test_a_two_stage_model_searches_under_its_fitted_prior_and_keeps_it(tmp_path):
    anasyn.fit(*shapes(), replace(METHODS["latent"], two_stage=True)).save(tmp_path / "model")
    model, plain = anasyn.load(tmp_path / "model"), trained("latent")
    assert (model.predict(IMAGES) == LABELS).all()
    assert not np.allclose(model.classify(IMAGES).energies, plain.classify(IMAGES).energies)
