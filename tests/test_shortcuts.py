"""`predict` skips work, and must give the answers that the whole work gives."""

import numpy as np
import pytest
import torch
from conftest import normal, shapes, trained
from test_certificates import KINDS, random_atlas

import anasyn
from anasyn import tensors
from anasyn.lenses.base import sum_error
from anasyn.search.screen import Screen
from anasyn.search.searcher import Searcher


def blends(images, count):
    """Many of them lie near a boundary."""
    rng = torch.Generator().manual_seed(0)
    first, second = torch.as_tensor(images)[torch.randint(len(images), (2, count), generator=rng)]
    return first.lerp(second, 0.3 + 0.4 * torch.rand(count, 1, 1, 1, generator=rng))


def test_predict_answers_as_classify_does(model):
    images = blends(shapes(seed=1)[0], 60)
    assert model.predict(images).tolist() == model.classify(images).labels.tolist()


def test_a_leader_descends_only_if_a_rival_passes_its_start(monkeypatch):
    model, descend, counts = trained("eabs"), Searcher.descend, []

    def counting(searcher, targets, pairs, starts):
        counts.append(len(pairs.images))
        return descend(searcher, targets, pairs, starts)

    monkeypatch.setattr(Searcher, "descend", counting)
    model.with_search(shortlist=1).predict(shapes()[0])
    assert not counts
    model.with_search(shortlist=2).predict(blends(shapes()[0], 60))
    assert counts[0] == 60 > counts[1] > 0


@pytest.mark.parametrize("kind", KINDS)
def test_the_screen_only_lowers_scores_and_only_those_far_behind(kind):
    pipeline = random_atlas(0, kind, pixels=30, classes=6, each=3, rank=12).pipeline
    charts = pipeline.solved[torch.float64].charts
    points = charts.centres.repeat(10, 1) + 0.1 * normal(180, charts.centres.shape[1])
    exact, doubts = charts.class_scores(points), torch.full((180,), 0.05)
    scores = Screen(charts, charts.to(torch.float32)).class_scores(points.float(), doubts).double()
    is_near = exact <= exact.amin(1, keepdim=True) + 0.05
    assert (scores <= exact + 1e-4).all()
    torch.testing.assert_close(scores[is_near], exact[is_near], atol=1e-4, rtol=0)
    assert (scores[~is_near] > exact.amin(1, keepdim=True).expand_as(exact)[~is_near] + 0.049).all()
    assert kind in ("same centres", "photo") or (scores < exact - 0.01).any()


def test_the_screened_atlas_gives_the_float64_answers_even_at_a_boundary():
    model = anasyn.load("mnist-atlas")
    exact = model.pipeline.solved[torch.float64]
    pictures = np.concatenate([some.pictures for some in model.samples(12)])
    inner = torch.from_numpy(pictures).flatten(1).double()
    outer, first = inner.roll(12, 0), exact(inner).argmin(1)
    for _ in range(16):
        same = (exact(middle := (inner + outer) / 2).argmin(1) == first)[:, None]
        inner, outer = middle.where(same, inner), outer.where(same, middle)
    images = torch.cat([inner.lerp(outer, share) for share in (-300, -3, 0, 1, 4, 300)])
    images = images.clamp(0, 1).float()
    assert model.pipeline.screen
    answers = model.predict(images.view(-1, 1, 28, 28))
    assert answers.tolist() == exact(images).float().argmin(1).tolist()


@pytest.mark.parametrize("sizes", [(1, 9, 70), (70, 9, 1), (30_000, 1, 2), (700, 145, 50)])
def test_a_product_by_convolution_stays_within_the_proofs_rounding(sizes, monkeypatch):
    monkeypatch.setattr(tensors, "LARGE_PRODUCT", 0)
    rows, terms, columns = sizes
    first, second = normal(rows, terms).requires_grad_(), normal(terms, columns).T
    product = tensors.all_dots(first, second)
    exact, size = first.double() @ second.double().T, first.abs() @ second.abs().T
    assert product.is_contiguous()
    assert ((product - exact).abs() <= sum_error(terms) * size).all()
    (gradient,) = torch.autograd.grad(product.square().sum() / 2, first)
    torch.testing.assert_close(gradient, product @ second, atol=1e-2, rtol=1e-4)
    slope = torch.func.jvp(lambda rows: tensors.all_dots(rows, second), (first,), (first,))[1]
    torch.testing.assert_close(slope, product, atol=1e-4, rtol=1e-4)


def test_large_products_change_no_answer_and_no_gradient(model, monkeypatch):
    def logits_and_gradient():
        images = torch.from_numpy(shapes(4, seed=1)[0]).requires_grad_()
        logits = model(images)
        return logits, *torch.autograd.grad(logits[:, 0].sum(), images)

    plain = logits_and_gradient()
    monkeypatch.setattr(tensors, "LARGE_PRODUCT", 0)
    torch.testing.assert_close(logits_and_gradient(), plain, atol=1e-2, rtol=1e-3)
