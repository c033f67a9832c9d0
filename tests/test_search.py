import numpy as np
import pytest
import torch
from conftest import shapes, trained

import anasyn
from anasyn import ABS, EABS, AnasynError
from anasyn.data.images import Shape
from anasyn.generators.decoders import Decoders
from anasyn.generators.generator import Generator
from anasyn.search import searcher as searcher_module
from anasyn.search.bank import Bank
from anasyn.search.searcher import Searcher
from anasyn.search.tiles import Pairs, map_tiles

SIZES = {"latent_size": 4, "width": 16, "bank": 200, "prior_weight": 0.7}


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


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
    generator = Generator(config, 3, Shape(1, 10, 10))
    generator.decoders = LinearDecoders(tangents, centres)
    searcher, pairs = Searcher(generator, config), Pairs.of(torch.arange(3).expand(5, 3))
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
    generator = Generator(config, 3, shape, latent_sizes=torch.tensor([4, 4, 3])).eval()
    make = generator.variational_energy if variances else generator.energy
    energy = make(normal(2, 5, shape.pixels).sigmoid(), torch.tensor([2, 0]))
    states = normal(2, 5, 8 if variances else 4).requires_grad_()
    (expected,) = torch.autograd.grad(energy(states).energies.sum(), states)
    with torch.no_grad():
        torch.testing.assert_close(energy(states).gradient(), expected, atol=1e-4, rtol=1e-3)


def test_paper_decoders_are_the_authors_network():
    decoders = Generator(ABS.paper(width=1), 2, Shape(1, 28, 28)).eval().decoders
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
    generator = trained(name).searcher.generator
    bank, images = Bank(generator, 50, exact=exact), torch.from_numpy(shapes(2)[0]).flatten(1)
    images = generator.likelihood.targets(images)
    entries = bank.latents.expand(4, -1, -1)
    table = torch.stack([generator.energy(x, torch.arange(4))(entries).energies for x in images])
    energies, latents = bank.look_up(images)
    torch.testing.assert_close(energies, table.amin(2), atol=1e-3 if exact else 0.02, rtol=0)
    assert (latents == bank.latents[table.argmin(2)]).float().mean() >= (1 if exact else 0.9)
    pairs = Pairs(torch.tensor([5, 0, 5]), torch.tensor([3, 1, 0]))
    assert bank.look_up_pairs(images, pairs).equal(latents[pairs])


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


def test_the_encoder_repairs_the_ranking_of_a_poor_bank(monkeypatch):
    model, (images, _) = trained("eabs").with_search(bank=1, steps=0), shapes(10, seed=3)
    blends = 0.53 * images + 0.47 * np.roll(images, 1, axis=0)
    expected, agreement = model.with_search(shortlist="all").predict(blends), []
    monkeypatch.setattr(model, "LONGEST", 1)
    for share in (0, 1):
        monkeypatch.setattr(model, "POOL_SHARE", share)
        result = model.classify(blends)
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
    searcher = trained(name).with_search().searcher.to("meta")
    with torch.device("meta"):
        targets, states = torch.zeros(2, 5, 80), torch.zeros(2, 5, searcher.generator.latent_size)
        energies, _ = searcher._descend_tiles(targets, torch.arange(2), states, states, None)
    assert energies.shape == (2, 5)


def test_the_compiled_descent_is_one_graph_with_the_same_result(monkeypatch):
    whole = torch.compile(Searcher._descend_tiles, backend="eager", fullgraph=True, dynamic=False)
    monkeypatch.setattr(searcher_module, "_compiled", lambda device: whole)
    model, x = trained("eabs").with_search(shortlist="all", steps=2), torch.tensor(shapes(3)[0][:9])
    torch.testing.assert_close(model.with_search(compiled=True)(x), model(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "config",
    [
        ABS(updates=3, shortlist=2),
        EABS(updates=3, shortlist=2),
        anasyn.Tree(updates=3, splits="naive", bank=16),
        anasyn.Code(updates=3, codebook=[f"{n:010b}" for n in range(1000)], bank=16, steps=1),
        anasyn.Latent(updates=3, bank=16),
        anasyn.Atlas(updates=3),
    ],
    ids=lambda config: config.name,
)
def test_a_thousand_classes(config, tmp_path):
    images = normal(2000, 8, 8).sigmoid()
    model = anasyn.fit(images, np.arange(2000) % 1000, config, progress=False)
    logits = model(images[:2, None])
    assert logits.shape == (2, 1000)
    assert logits.isfinite().all()
    assert sum(buffer.nbytes for buffer in model.buffers()) < 20e6
    model.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 20e6
