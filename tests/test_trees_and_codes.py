import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import METHODS, NAMES, changed, shapes, trained
from PIL import Image

import anasyn
from anasyn import AnasynError, Code, Tree
from anasyn.robustness.pgd import differentiate
from anasyn.search.searcher import Searcher
from anasyn.training import autoencoders, checkpoints

IMAGES, LABELS = shapes()
BLENDS = (IMAGES + np.roll(IMAGES, 1, axis=0)) / 2


def test_only_the_nodes_on_a_path_are_searched(monkeypatch):
    noise = np.random.default_rng(0).random((26, 6, 6))
    model = anasyn.fit(noise, np.arange(26) % 13, Tree(splits="naive", updates=2, bank=4))
    counted, descend = [], Searcher.descend
    monkeypatch.setattr(
        Searcher, "descend", lambda s, x, pairs, z: counted.append(pairs) or descend(s, x, pairs, z)
    )
    result = model.classify(noise)
    assert len(counted) <= 4
    assert torch.cat([p.images for p in counted]).bincount().tolist() == result.searches.tolist()
    for explanation, searches in zip(model.explain(noise), result.searches, strict=True):
        taken = [d.sides[int(np.argmax(d.likelihoods))].classes for d in explanation.decisions]
        assert searches == 2 * len(taken) <= 8
        assert taken[-1] == [explanation.label]
        assert all(explanation.label in side for side in taken)
    sizes = model.pipeline.generator.mask.sum((1, 2)).tolist()
    deep = set(zip(model.pipeline.generator.group_sizes[6:], sizes[6:], strict=True))
    assert sizes[:6] == [model.config.shallow_latent_size] * 6 == [6] * 6
    assert deep == {(1, model.config.latent_size), (2, 5)}


def test_hedging_follows_both_branches_only_where_a_node_is_unsure():
    model = trained("tree")
    assert model.classify(BLENDS).searches.tolist() == [4] * len(BLENDS)
    assert model.with_search(hedge=1e6).classify(IMAGES).searches.tolist() == [6] * len(IMAGES)
    roots = [explanation.decisions[0].sides for explanation in model.explain(BLENDS)]
    nats = np.array([abs(a.energy - b.energy) for a, b in roots]) / model.config.prior_weight
    hedged = model.with_search(hedge=float(np.median(nats)))
    assert ((hedged.classify(BLENDS).searches == 6) == (nats < np.median(nats))).all()
    assert (hedged.predict(IMAGES) == LABELS).all()
    with pytest.raises(AnasynError, match="both branches"):
        hedged.estimate_radius(IMAGES)


def test_a_beam_follows_the_best_sides_of_each_depth():
    noise = np.random.default_rng(0).random((80, 6, 6))
    model = anasyn.fit(noise, np.arange(80) % 40, Tree(splits="naive", updates=2, bank=4))
    every = changed(model, beam_gap=1e9).with_search(beam=40)
    decision, flat = every.pipeline.decision, model.prepare(noise).flatten(1)
    energies = decision.search(every.pipeline.searcher, flat).energies
    assert every.classify(noise).searches.tolist() == [78] * 80
    gap = float((energies[:, 0] - energies[:, 1]).abs().median()) * 3
    model = changed(model, beam_gap=gap / decision.nat)

    def by_hand(energies):
        nodes, leaves, searches = {0: 0}, [], 0
        while nodes:
            lost = {
                side: above + max(0, energies[side] - energies[side ^ 1])
                for node, above in nodes.items()
                for side in (2 * node, 2 * node + 1)
            }
            best = sorted((energies[side] + lost[side], side) for side in lost)[:3]
            best = [(score, side) for score, side in best if score < best[0][0] + gap]
            nodes = {int(decision.below[s]): lost[s] for _, s in best if decision.below[s] > 0}
            leaves += [(score, side) for score, side in best if decision.below[side] < 0]
            searches += len(lost)
        return decision.class_groups[:, 0].tolist().index(min(leaves)[1]), searches

    result = model.classify(noise)
    assert model.config.beam == 3
    assert list(zip(result.labels, result.searches, strict=True)) == [*map(by_hand, energies)]
    assert (
        result.searches.min()
        < result.searches.max()
        <= model.pipeline.decision.searches_per_image
        == 30
    )
    with pytest.raises(AnasynError, match="has a beam"):
        model.estimate_radius(noise)

    # The attack on the beam: a class has room in it exactly if its leaf is reached.
    room = model.pipeline.search_attack_losses()["beam pgd"]
    answers, last = torch.tensor(result.labels), torch.tensor(result.energies.argmax(1))
    assert (room(flat, answers, answers) > 0).all()
    assert (room(flat, last, last) < 0).float().mean() > 0.9
    rooms, slopes = differentiate(lambda images: room(images, answers, answers), flat)
    assert (room(flat - 0.01 * slopes, answers, answers) < rooms).float().mean() > 0.9


def test_a_manual_tree_from_a_list_or_a_file(tmp_path):
    nested = ["frame", ["post", ["dot", "bar"]]]
    (tmp_path / "tree.json").write_text(json.dumps(nested), encoding="utf-8-sig")
    for splits in (nested, tmp_path / "tree.json"):
        model = anasyn.fit(IMAGES, LABELS, replace(METHODS["tree"], splits=splits, updates=2))
        assert model.config.splits == ("frame", ("post", ("dot", "bar")))


@pytest.mark.parametrize(
    "codebook",
    [
        {"post": "110", "bar": "000", "dot": "011", "frame": [1, 0, 1]},
        np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]),
        [[-1, -1, -1], [-1, 1, 1], [1, -1, 1], [1, 1, -1]],
    ],
)
def test_a_users_own_code(codebook):
    model = anasyn.fit(IMAGES, LABELS, Code(codebook=codebook, updates=2, bank=4))
    assert model.config.codebook == tuple(zip(NAMES, ["000", "011", "101", "110"], strict=True))
    assert model.classify(IMAGES[:1]).searches.tolist() == [6]


def test_the_two_decodings():
    words = {"bar": "000", "dot": "111", "frame": "100", "post": "010"}
    product = anasyn.fit(IMAGES, LABELS, Code(codebook=words, updates=2, bank=4))
    # Bit 1 is surely 0, and the others just about 0 and 1: 001 is nearest to 000.
    energies = torch.tensor([[1.0, 9, 2, 3, 7, 1], [3, 2, 9, 1, 9, 1], [1, 3, 1, 2, 9, 1]])
    assert product.pipeline.decision.decide(energies, None)[0].tolist() == pytest.approx(
        [10 / 3, 13 / 3, 6, 11 / 3]
    )
    assert product.pipeline.decision.decide(energies, None).argmin(1).tolist() == [0, 1, 1]
    assert product.with_search(decoding="hamming").pipeline.decision.decide(energies, None).argmin(
        1
    ).tolist() == [
        0,
        1,
        0,
    ]


WORDS = {"bar": "00", "dot": "01", "frame": "10", "post": "11"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Tree(splits=[["bar", "dot"], "post"]), "omits 'frame'"),
        (Tree(splits=[["bar", "dot"], ["frame", "post", "dot"]]), "repeats 'dot'"),
        (Tree(splits=[["bar", "dot"], ["Frame", "post"]]), "'Frame'.*Did you mean 'frame'"),
        (Tree(splits=[["bar", "dot"], [], ["frame", "post"]]), "empty list"),
        (Tree(splits="manual"), "greedy, naive, or a JSON file"),
        (Code(codebook={"bar": "00", "dot": "01", "frame": "10"}), "omits 'post'"),
        (Code(codebook=WORDS | {"pots": "11"}), "'pots'.*Did you mean 'post'"),
        (Code(codebook=WORDS | {"post": "01"}), "gives 'dot' and 'post' the same codeword"),
        (Code(codebook=WORDS | {"post": "111"}), "'bar' and 'post' differ in length"),
        (Code(codebook=WORDS | {"post": "12"}), "'post' must be 0s and 1s"),
        (Code(codebook={k: v + "1" for k, v in WORDS.items()}), "Bit 3.*same for all"),
        (Code(codebook={k: v + "10"[int(v[0])] for k, v in WORDS.items()}), "Bits 1 and 3"),
        (Code(codebook=[[0, 1], [1, 0]]), "2 rows, and the data 4"),
        (Code(codebook="thesis"), "for 10 classes"),
        (Code(bits=1), "from 2 to 3"),
    ],
)
def test_a_bad_tree_or_code_is_refused_before_any_training(config, message, monkeypatch):
    monkeypatch.setattr(autoencoders, "optimise", None)
    with pytest.raises(AnasynError, match=message):
        anasyn.fit(IMAGES, LABELS, config)


def test_a_key_repeated_in_a_file_is_refused(tmp_path):
    (tmp_path / "code.json").write_text(json.dumps(WORDS)[:-1] + ', "dot": "11"}')
    with pytest.raises(AnasynError, match="repeats 'dot'"):
        anasyn.fit(IMAGES, LABELS, Code(codebook=str(tmp_path / "code.json")))


def test_a_checkpoint_is_refused_once_the_trees_file_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
    file, config = (
        tmp_path / "tree.json",
        Tree(splits=str(tmp_path / "tree.json"), updates=2, bank=4),
    )
    file.write_text('["bar", "dot", "frame", "post"]')
    anasyn.fit(IMAGES, LABELS, config, checkpoint=tmp_path / "checkpoint")
    file.write_text('["bar", "post", "frame", "dot"]')
    with pytest.raises(AnasynError, match="the tree was"):
        anasyn.fit(IMAGES, LABELS, config, checkpoint=tmp_path / "checkpoint")


def test_splits_shows_the_tree_that_training_uses(run, shapes_file, tmp_path):
    command = ("splits", shapes_file, "--updates", 100)
    tree = json.loads(run(*command, "--json", "--out", tmp_path / "tree.png")[1])
    assert Tree(splits=tree).splits == trained("tree").config.splits
    assert np.asarray(Image.open(tmp_path / "tree.png")).std() > 10
    lines = run("splits", shapes_file, "--updates", 2, "--splits", "naive")[1].splitlines()
    assert [line.split("  (d = ")[0] for line in lines] == [
        "bar, dot / frame, post",
        "├── bar / dot",
        "└── frame / post",
    ]


def test_evaluate_gives_and_draws_each_nodes_accuracy(run, shapes_file, tmp_path):
    trained("tree").save(tmp_path / "model")
    command = ("evaluate", tmp_path / "model", shapes_file)
    nodes = json.loads(run(*command, "--json", "--out", tmp_path)[1])["nodes"]
    assert [(n["depth"], n["images"], n["accuracy"]) for n in nodes] == [
        (1, 12, 1),
        *[(2, 6, 1)] * 2,
    ]
    assert np.asarray(Image.open(tmp_path / "tree.png")).std() > 10
    assert "(100.00% of 6)" in run(*command)[1]
