from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from conftest import changed, normal, patterns, shapes, trained

import anasyn
from anasyn import ABS, EABS, AnasynError
from anasyn.data.images import Shape
from anasyn.generators.decoders import Decoders
from anasyn.generators.generator import Generator
from anasyn.generators.likelihoods import make_likelihood
from anasyn.generators.warps import _resample_backward
from anasyn.search.bank import Bank
from anasyn.search.searcher import Searcher
from anasyn.search.tiles import Pairs, map_tiles
from anasyn.specs import Blueprint, LikelihoodSpec, NetworkSpec, SearchSpec

SIZES = {"latent_size": 4, "width": 16, "bank": 200, "prior_weight": 0.7}
LAYOUT = {"patch": 2, "feature_bias_rate": 1.0, "encoder_width": 16}
LAYOUT |= dict.fromkeys(["shared_features", "shared_head", "shared_discriminator"], False)


def specs(config):
    config = replace(config, likelihood=config.likelihood or "pixels", warp=config.warp or 0)
    blueprint = Blueprint(config, LAYOUT, None, None)
    return blueprint.spec(NetworkSpec), blueprint.spec(SearchSpec)


WORDS = [f"{number:06b}" for number in range(64)]


def singles(classes):
    return [[own] for own in range(classes)]


class LinearDecoders(Decoders):
    def __init__(self, tangents, centres):
        super().__init__()
        self.tangents, self.centres = tangents, centres

    def select(self, groups):
        tangents, centres = self.tangents[groups], self.centres[groups, None]
        return lambda latents: (latents @ tangents + centres, lambda slope: slope @ tangents.mT)


def linear_search(config, tangents):
    """Search 5 images against 3 linear decoders. Returns the residuals at z = 0 too."""
    centres, images = normal(3, 100, seed=1) / 10, normal(5, 100, seed=2) / 4
    network, search = specs(config)
    generator = Generator(network, singles(3), Shape(1, 10, 10))
    generator.decoders = LinearDecoders(tangents, centres)
    searcher, pairs = Searcher(generator, search), Pairs.of(torch.arange(3).expand(5, 3))
    with torch.no_grad():
        energies, states = searcher.descend(images, pairs, searcher.starts(images, pairs))
    return energies.view(5, 3), states.view(5, 3, -1), images[:, None] - centres


@pytest.mark.parametrize(
    ("search", "tolerance"),
    [({"steps": 2}, 1e-4), ({"steps": 9}, 1e-4), ({"descent": "adam", "steps": 200}, 1e-2)],
)
def test_search_finds_a_linear_decoders_closed_form_optimum(search, tolerance):
    tangents = normal(3, 4, 100) * torch.tensor([0.4, 0.2, 0.1, 0.02])[:, None]
    energies, latents, residuals = linear_search(ABS(**SIZES, **search), tangents)
    pull = torch.einsum("gdp,ngp->ngd", tangents, residuals)
    curvature = tangents @ tangents.mT + 0.35 * torch.eye(4)
    best = torch.linalg.solve(curvature.expand(5, 3, 4, 4), pull)
    torch.testing.assert_close(latents, best, atol=tolerance, rtol=0)
    lowest = residuals.square().sum(-1) - (pull * best).sum(-1)
    torch.testing.assert_close(energies, lowest, atol=tolerance, rtol=0)


def test_fitted_variances_are_the_exact_posteriors_of_a_linear_decoder():
    lengths = torch.tensor([3.0, 2.0, 1.0, 0.5])
    tangents = torch.linalg.qr(normal(3, 100, 4)).Q.mT * lengths[:, None]
    _, states, _ = linear_search(ABS(**SIZES, variances=True, steps=25), tangents)
    exact = (0.7 / (0.7 + 2 * lengths**2)).sqrt()
    torch.testing.assert_close(states[..., 4:].exp(), exact.expand(5, 3, 4), atol=5e-3, rtol=0)


@pytest.mark.parametrize("shape", [Shape(1, 8, 8), Shape(3, 11, 26)])
@pytest.mark.parametrize("decoder", ["trunk", "paper"])
@pytest.mark.parametrize("variances", [False, True])
@pytest.mark.parametrize(("likelihood", "warp"), [("pixels", 0), ("gain", 0), ("photo", 3)])
def test_hand_written_backward_matches_autograd(shape, decoder, variances, likelihood, warp):
    config = EABS(**SIZES, decoder=decoder, likelihood=likelihood, warp=warp)
    generator = Generator(specs(config)[0], singles(3), shape, latent_sizes=[4, 4, 3]).eval()
    make = generator.variational_energy if variances else generator.energy
    energy = make(normal(2, 5, shape.pixels).sigmoid(), torch.tensor([2, 0]))
    states = normal(2, 5, 8 if variances else 4).requires_grad_()
    (expected,) = torch.autograd.grad(energy(states).energies.sum(), states)
    with torch.no_grad():
        torch.testing.assert_close(energy(states).gradient(), expected, atol=1e-4, rtol=1e-3)


def test_hand_written_backward_passes_through_templates_waves_and_smoothing():
    config = EABS(**SIZES | {"latent_size": 16}, warp=14, smoothing=1.0)
    members = [range(5), [5], [1, 2]]
    network = replace(specs(config)[0], selector_size=3)
    generator = Generator(network, members, Shape(3, 11, 26)).eval()
    generator.decoders.members.templates.data = normal(*generator.decoders.members.templates.shape)
    energy = generator.energy(normal(3, 5, 3 * 11 * 26).sigmoid(), torch.tensor([2, 0, 1]))
    states = normal(3, 5, 19).requires_grad_()
    (expected,) = torch.autograd.grad(energy(states).energies.sum(), states)
    assert expected[:2, :, 16:].abs().min() > 0
    assert expected[2, :, 16:].abs().max() == 0
    with torch.no_grad():
        torch.testing.assert_close(energy(states).gradient(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("shape", [Shape(1, 8, 8), Shape(3, 5, 12)])
@pytest.mark.parametrize("smoothing", [0.3, 1.0, 20.0])
def test_smoothing_never_stretches_a_distance_and_can_be_undone(shape, smoothing):
    likelihood = make_likelihood(LikelihoodSpec(likelihood="pixels", smoothing=smoothing), shape)
    assert torch.linalg.matrix_norm(likelihood.targets(torch.eye(shape.pixels)), 2) <= 1 + 1e-5
    images = normal(4, shape.pixels).sigmoid()
    assert not likelihood.targets(images).allclose(images, atol=1e-4)
    restored = likelihood.in_pixels(likelihood.targets(images), images)
    torch.testing.assert_close(restored, images, atol=1e-4, rtol=0)


def test_paper_decoders_are_the_authors_network():
    decoders = Generator(specs(ABS.paper(width=1))[0], singles(2), Shape(1, 28, 28)).eval().decoders
    layers, latents = [], normal(2, 3, 8)
    for weight, sizes in zip(
        decoders.weights,
        [(8, 32, 4, 1), (32, 16, 5, 2), (16, 16, 5, 2), (16, 1, 4, 1)],
        strict=True,
    ):
        layer = torch.nn.ConvTranspose2d(*sizes, bias=False)
        layer.load_state_dict({"weight": weight[1]})
        layers += [layer, torch.nn.BatchNorm2d(sizes[1]), torch.nn.ELU()]
    plain = torch.nn.Sequential(*layers[:-2], torch.nn.Sigmoid()).eval()
    drawings, _ = decoders.select(torch.arange(2))(latents)
    torch.testing.assert_close(drawings[1], plain(latents[1, :, :, None, None]).flatten(1))


@pytest.mark.parametrize(("name", "exact"), [("eabs", True), ("eabs", False), ("eabs-photo", True)])
@torch.no_grad()
def test_look_up_finds_the_best_entry(name, exact):
    generator = trained(name).pipeline.generator
    spec = replace(trained(name).pipeline.search_spec, bank=50, exact_bank=exact)
    bank, images = Bank(generator, spec), torch.from_numpy(shapes(2)[0]).flatten(1)
    images = generator.likelihood.targets(images)
    entries = bank.latents.expand(4, -1, -1)
    table = torch.stack([generator.energy(x, torch.arange(4))(entries).energies for x in images])
    energies, latents = bank.look_up(images)
    torch.testing.assert_close(energies, table.amin(2), atol=1e-3 if exact else 0.02, rtol=0)
    assert (latents == bank.latents[table.argmin(2)]).float().mean() >= (1 if exact else 0.9)
    pairs = Pairs(torch.tensor([5, 0, 5]), torch.tensor([3, 1, 0]))
    some_energies, some_latents = bank.look_up_pairs(images, pairs)
    assert some_latents.equal(latents[pairs])
    torch.testing.assert_close(some_energies, energies[pairs], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_every_pair_once_within_the_chunk_size(seed):
    rng = np.random.default_rng(seed)
    groups = torch.from_numpy(rng.geometric(rng.uniform(0.02, 0.9), rng.integers(1, 300)))
    rows = int(rng.integers(1, 70))

    def echo(tile_groups, pairs):
        assert pairs.numel() <= rows
        return pairs, tile_groups[:, None].expand_as(pairs)

    pairs, seen = map_tiles(echo, groups, rows)
    assert pairs.equal(torch.arange(len(groups)))
    assert seen.equal(groups)


def test_with_search_changes_the_search_and_leaves_the_model():
    model, images = trained("eabs").with_search(shortlist="all"), shapes(2)[0]
    before = model.classify(images)
    none, more = (model.with_search(steps=steps).classify(images) for steps in (0, 30))
    assert (more.energies <= before.energies + 1e-5).all()
    assert before.energies.sum() < none.energies.sum()
    assert model.with_search(shortlist=2).classify(images).searches.tolist() == [2] * 8
    assert model.with_search(shortlist=9).classify(images).searches.tolist() == [4] * 8
    np.testing.assert_array_equal(model.classify(images).energies, before.energies)


def test_the_encoder_gives_a_start_only_where_it_beats_the_bank():
    model, images = trained("eabs").with_search(steps=0, bank=2, shortlist="all"), shapes(2)[0]
    with_it, without = (
        model.with_search(encoder=e).classify(images).energies for e in (True, False)
    )
    assert (with_it <= without + 1e-2).all()
    assert (with_it < without - 0.05).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"latent_size": 3}, "not a search setting"),
        ({"steps": -1}, "0 or more"),
        ({"shortlist": "some"}, "int or 'auto' or 'all'"),
        ({"encoder": True}, "without its encoders"),
        ({"bank": 10**9}, "past the limit"),
    ],
)
def test_with_search_refuses(change, message):
    with pytest.raises(AnasynError, match=message):
        trained("abs").with_search(**change)


def test_the_automatic_shortlist_searches_more_where_there_is_doubt():
    model, (images, _) = trained("eabs"), shapes(10, seed=3)
    blends = (images + np.roll(images, 1, axis=0)) / 2
    assert model.classify(images).searches.mean() < 1.5 <= model.classify(blends).searches.mean()
    assert (model.predict(blends) == model.with_search(shortlist="all").predict(blends)).all()


def test_the_encoders_starts_cut_the_shortlist_and_never_lengthen_it():
    model, (images, _) = trained("eabs").with_search(bank=2), shapes(10, seed=3)
    blends = 0.65 * images + 0.35 * np.roll(images, 1, axis=0)
    cut, loose, plain = (
        changed(model, start_factor=factor).classify(blends) for factor in (1.1, 100, None)
    )
    assert (loose.searches == plain.searches).all()
    assert cut.searches.sum() < plain.searches.sum()
    assert (model.predict(blends) == plain.labels).all()


def test_the_encoder_repairs_the_ranking_of_a_poor_bank(monkeypatch):
    model, (images, _) = trained("eabs").with_search(bank=1, steps=0), shapes(10, seed=3)
    blends = 0.53 * images + 0.47 * np.roll(images, 1, axis=0)
    expected, agreement = model.with_search(shortlist="all").predict(blends), []
    for share in (0, 1):
        monkeypatch.setattr(type(model.pipeline.decision), "RERANKED_SHARE", share)
        result = changed(model, max_shortlist=1).classify(blends)
        assert (result.searches == 1).all()
        agreement.append((result.labels == expected).mean())
    assert agreement[0] < agreement[1]


@pytest.mark.parametrize("name", ["eabs", "eabs-photo", "tree", "code", "latent"])
def test_half_precision_keeps_the_labels_even_of_close_calls(name):
    model, (images, _) = trained(name), shapes(5, seed=3)
    images = np.concatenate([images, (images + np.roll(images, 1, axis=0)) / 2])
    half, full = model.with_search(half=True).classify(images), model.classify(images)
    assert (half.labels == full.labels).all()
    assert 0 < np.median(np.abs(half.energies.min(1) / full.energies.min(1) - 1)) < 0.01


@pytest.mark.parametrize("name", ["eabs-photo", "tree", "latent"])
def test_the_descent_never_reads_a_value_back(name):
    """The meta device has no values, so anything that would make a host wait for a GPU fails."""
    searcher = trained(name).with_search().pipeline.to("meta").searcher
    with torch.device("meta"):
        targets, states = torch.zeros(2, 5, 80), torch.zeros(2, 5, searcher.generator.latent_size)
        energies, _ = searcher._descend_tiles(targets, torch.arange(2), states, states, None)
    assert energies.shape == (2, 5)


def test_an_evaluation_compiles_the_descent_once_and_gets_the_same_result():
    graphs = []
    model, (images, labels) = trained("eabs").with_search(steps=1), shapes(3, seed=1)
    brief = anasyn.Preset(steps=2, rivals=1, restarts=0, queries=2, checked=2, exhaustive=False)
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        compiled, plain = (
            anasyn.evaluate(model.with_search(compiled=c), images, labels, ["l2:1"], preset=brief)
            for c in (True, False)
        )
    assert len(graphs) == 1
    np.testing.assert_allclose(compiled.confidences, plain.confidences, atol=1e-3)
    assert compiled.attacks[0].robust.tolist() == plain.attacks[0].robust.tolist()


def test_the_published_shared_latent_space_descends_in_half_precision():
    model = anasyn.fit(*shapes(), anasyn.Latent.paper(updates=1, bank=8, steps=2, half=True))
    assert np.isfinite(model.classify(shapes(1)[0]).energies).all()


@pytest.mark.parametrize("name", ["eabs", "eabs-photo"])
@pytest.mark.parametrize("contrast", [1, 0.01])
def test_the_gradient_of_one_energy_is_the_true_one(name, contrast):
    """Without a descent the latents stay put, so autograd through the decoder is exact."""
    pipeline = trained(name).with_search(shortlist="all", steps=0, encoder=False).pipeline
    x = (0.5 + contrast * (torch.from_numpy(shapes(1)[0]).flatten(1) - 0.5)).requires_grad_()
    (ours,) = torch.autograd.grad(pipeline(x).values[:, 0].sum(), x)
    targets, pairs = pipeline.likelihood.targets(x), Pairs.of(torch.zeros(4, 1).long())
    energies, _ = pipeline.searcher.score(targets, pairs, pipeline.searcher.starts(targets, pairs))
    torch.testing.assert_close(
        ours, torch.autograd.grad(energies.sum(), x)[0], rtol=1e-3, atol=1e-3
    )


def test_our_backward_pass_of_a_warp_is_torchs():
    canvas, gradient, grid = normal(2, 3, 4, 5), normal(2, 3, 4, 5, seed=1), normal(2, 4, 5, 2)
    ours = _resample_backward(gradient, canvas, grid)
    with torch.no_grad():
        theirs = _resample_backward(gradient, canvas, grid)
    torch.testing.assert_close((ours[0].view_as(canvas), ours[1].view_as(grid)), theirs)


@pytest.mark.parametrize(("name", "setting"), [("eabs", "shortlist"), ("latent", "starts")])
def test_the_larger_search_leaves_no_class_out(name, setting):
    model = trained(name).with_search(**{setting: 1})
    larger = model.with_search(**model.pipeline.larger_search(10))
    assert larger.classify(shapes(1)[0]).searches.tolist() == [4] * 4


@pytest.mark.parametrize(
    ("config", "least"),
    [
        (EABS(updates=3, shortlist=2, steps=0), 0),
        (anasyn.Tree(updates=3, splits="naive", bank=16, steps=0), 0),
        (anasyn.Code(updates=3, codebook=[f"{n:010b}" for n in range(1000)], bank=16, steps=0), 0),
        (anasyn.Latent(updates=3, bank=16, steps=0), 0),
        (anasyn.Atlas(updates=3, lens="subspace"), 0.95),
    ],
    ids=["eabs", "tree", "code", "latent", "atlas"],
)
def test_a_thousand_classes_stay_small(config, least, tmp_path, monkeypatch):
    """Three updates teach a decoder nothing. The next test asks those for accuracy."""
    monkeypatch.setattr("anasyn.training.monitor.MAX_IMAGES", 10)
    images, labels = patterns(1000, 2)
    model = anasyn.fit(images, labels, config, progress=False)
    if model.pipeline.searches_latents:  # calibrating on 1,000 images went without a descent
        model = model.with_search(steps=4)
    images, labels = patterns(1000, 1, seed=1)
    logits = model(images[:40])
    assert logits.shape == (40, 1000)
    assert logits.isfinite().all()
    assert (logits.argmax(1).numpy() == labels[:40]).mean() >= least
    assert sum(buffer.nbytes for buffer in model.buffers()) < 20e6
    model.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 20e6


@pytest.mark.parametrize(
    "kind",
    [
        ABS,
        partial(anasyn.Tree, splits="naive"),
        partial(anasyn.Code, codebook=WORDS),
        anasyn.Latent,
    ],
    ids=["abs", "tree", "code", "latent"],
)
def test_more_classes_than_a_batch_has_tiles_are_learned(kind, monkeypatch):
    monkeypatch.setattr("anasyn.training.calibration.ENOUGH_HELD_OUT", 0)  # no cross-validation
    monkeypatch.setattr("anasyn.training.monitor.MAX_IMAGES", 10)
    config = kind(updates=150, learning_rate=0.02, augment=0, discriminative=False, bank=30)
    model = anasyn.fit(*patterns(64, 4), config, progress=False)
    images, labels = patterns(64, 1, seed=1)
    assert (model.predict(images) == labels).mean() > 0.5  # chance is 0.016
