"""What follows the number of classes, and the size of each group."""

import functools

import pytest
import torch
from conftest import normal, patterns, trained

import anasyn
from anasyn import EABS, Code, Latent, Tree
from anasyn.data.splits import Split
from anasyn.grouping.codes import read_code
from anasyn.pipelines.assembly import build
from anasyn.search.tiles import Pairs
from anasyn.specs import TrainingSpec
from anasyn.training import methods
from anasyn.training.run import Run

CLASSES = 24
IMAGES, LABELS = patterns(CLASSES, 2, seed=1)
BRIEF = {"updates": 60, "augment": 0.0, "learning_rate": 0.01, "bank": 20, "attack": "linf:0.05"}
CONFIGS = {"eabs": EABS, "tree": functools.partial(Tree, splits="naive"), "code": Code}
CONFIGS |= {"latent": Latent}


@functools.cache
def many(method):
    return anasyn.fit(*patterns(CLASSES, 6), CONFIGS[method](**BRIEF), progress=False)


def chosen(config, classes, monkeypatch, each=2, side=8):
    """The blueprint that would be trained."""
    monkeypatch.setattr(methods, "train_autoencoders", lambda blueprint, _: blueprint)
    images, labels = patterns(classes, each)
    images = torch.nn.functional.interpolate(images, side)
    run = Run.of(Split(images, labels), config, seed=0, device=torch.device("cpu"))
    return methods.METHODS[type(config)](config, run)


@pytest.mark.parametrize("method", CONFIGS)
def test_every_method_learns_many_classes_and_its_encoder_is_attacked(method, tmp_path):
    many(method).save(tmp_path / "model")
    model = anasyn.load(tmp_path / "model")
    assert (model.predict(IMAGES) == LABELS).mean() > 0.95
    images, class_ids = IMAGES.flatten(1).requires_grad_(), torch.from_numpy(LABELS)
    margins = model.pipeline.search_attack_losses()["encoder pgd"](images, class_ids, class_ids)
    assert torch.autograd.grad(margins.sum(), images)[0].abs().sum(1).min() > 0
    assert "encoder pgd" not in model.with_search(encoder=False).pipeline.search_attack_losses()


@pytest.mark.parametrize("method", ["eabs", "latent"])
def test_the_bank_overrules_an_encoder_that_nominates_the_wrong_classes(method, monkeypatch):
    model = many(method).with_search(bank=200)
    logits = model.pipeline.generator.class_logits
    monkeypatch.setattr(model.pipeline.generator, "class_logits", lambda x: -logits(x))
    assert (model.predict(IMAGES) == LABELS).mean() > 0.95


@torch.no_grad()
def test_a_group_draws_only_from_the_templates_of_its_own_classes():
    pipeline = many("tree").with_search().pipeline
    generator, groups = pipeline.generator, torch.arange(pipeline.generator.groups)
    latents = 3 * normal(len(groups), 200, generator.latent_size)
    before, templates = generator.draw(latents, groups), generator.decoders.members.templates
    generator.decoders.members.templates = torch.nn.Parameter(
        templates.index_fill(0, torch.tensor([7]), 1)
    )
    differs = (generator.draw(latents, groups) != before).flatten(1).any(1)
    assert differs.equal(pipeline.decision.grouping.membership[:, 7])


def test_a_larger_group_has_a_larger_latent_and_a_larger_bank():
    pipeline = many("tree").pipeline
    sizes, latents = torch.tensor(pipeline.generator.group_sizes), pipeline.generator.mask.sum(2)
    for table in (latents[:, 0], pipeline.searcher.bank.sizes):
        assert table[sizes == 1].max() < table[sizes == 2].min() < table[sizes == 12].min()
        assert table[sizes.argsort()].diff().min() >= 0


@torch.no_grad()
def test_a_look_up_sees_all_of_a_groups_own_entries_and_no_more():
    pipeline = trained("tree-many").with_search(exact_bank=True).pipeline
    bank, generator = pipeline.searcher.bank, pipeline.generator
    targets = pipeline.likelihood.targets(normal(5, 80).sigmoid())
    pairs = Pairs.of(torch.arange(6).expand(5, 6))
    energies, latents = bank.look_up_pairs(targets, pairs)
    assert bank.sizes.tolist() == [85, 85, 60, 60, 60, 60]
    for image, group, energy, latent in zip(*pairs, energies, latents, strict=True):
        own = bank.latents[: bank.sizes[group]]
        table = generator.energy(targets[image], group[None])(own[None]).energies[0]
        torch.testing.assert_close(energy, table.min(), atol=1e-4, rtol=1e-4)
        assert latent.equal(own[table.argmin()])


def test_updates_follow_the_number_of_groups(monkeypatch):
    updates = [chosen(EABS(), classes, monkeypatch).config.updates for classes in (10, 50, 200)]
    assert updates == [300, 700, 2800]
    assert chosen(Tree(splits="naive"), 16, monkeypatch).config.updates == 400


def test_the_default_code_of_many_classes_corrects_a_wrong_bit():
    words = read_code(many("code").config.codebook, many("code").classes).float()
    assert torch.pdist(words, p=1).min() >= 3
    assert trained("code").config.bits == 2


def test_the_paper_preset_keeps_the_thesis_sizes(monkeypatch):
    constants = chosen(Tree.paper(splits="naive"), CLASSES, monkeypatch).constants
    assert not any(constants[name] for name in ("selector_size", "bank_growth", "graded_latents"))


@pytest.mark.parametrize("config", [EABS(), Tree(splits="naive")], ids=["eabs", "tree"])
def test_checking_a_files_shapes_makes_no_table_of_groups_by_classes(config, monkeypatch):
    blueprint = chosen(config, 1000, monkeypatch)
    with torch.profiler.profile(profile_memory=True) as profile, torch.device("meta"):
        build(blueprint)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 1000**2


def test_photographs_train_briefly_under_attack_and_drawings_do_not(monkeypatch):
    def length(likelihood, **given):
        blueprint = chosen(EABS(likelihood=likelihood, **given), 2, monkeypatch, each=4000)
        return blueprint.config.updates, blueprint.spec(TrainingSpec).contested_updates

    assert length("photo", attack="l2:0.5") == (2000, 40)
    assert length("photo") == length("pixels", attack="l2:0.5") == (3000, 120)


def test_plentiful_images_get_an_affine_warp_under_the_whole_prior(monkeypatch):
    def sizes(each=250, **given):
        return chosen(EABS(likelihood="pixels", **given), 2, monkeypatch, each, side=16).config

    default, unwarped, few = sizes(), sizes(warp=0), sizes(each=20)
    assert (default.warp, default.smoothing, default.prior_weight) == (6, 0, unwarped.prior_weight)
    assert few.warp == 30 and few.prior_weight < default.prior_weight / 2
    assert sizes(latent_size=8).warp == 0
