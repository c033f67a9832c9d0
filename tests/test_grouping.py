"""Splits and codebooks. No network is trained here."""

import itertools
import math

import numpy as np
import pytest
import torch

from anasyn.grouping import codes
from anasyn.grouping.distances import Distances
from anasyn.grouping.splits import clustered_split, exact_split, greedy_tree
from anasyn.grouping.trees import grow, halves, leaves, list_nodes, read_tree
from anasyn.robustness.accuracy import node_accuracies
from benchmarks.trees import paired_difference


def blobs(classes, seed=0, centres=None):
    """Latents, their classes and their distances. The classes differ in size."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, 1.5, (classes, 4)) if centres is None else centres
    targets = np.repeat(np.arange(classes), rng.integers(3, 9, classes))
    latents = torch.tensor(centres[targets] + rng.normal(0, 0.7, (len(targets), 4))).float()
    return latents, torch.tensor(targets), Distances.of(latents, torch.tensor(targets))


def thesis_distance(latents, targets, left):
    on_left = torch.isin(targets, torch.tensor(left))
    gaps = torch.cdist(latents[on_left], latents[~on_left])
    return float(gaps.amin(1).mean() + gaps.amin(0).mean()) / 2


@pytest.mark.parametrize("classes", [3, 6, 7])
def test_the_exact_split_maximises_the_thesis_distance(classes):
    latents, targets, distances = blobs(classes)
    splits = itertools.combinations(range(classes), classes // 2)
    best = max(thesis_distance(latents, targets, left) for left in splits)
    found = exact_split(distances)
    sides = found.nonzero()[:, 0].tolist(), (~found).nonzero()[:, 0].tolist()
    assert thesis_distance(latents, targets, sides[0]) == pytest.approx(best, rel=1e-4)
    assert distances.between(sides) == pytest.approx(best, rel=1e-4)


def test_clustering_with_swaps_comes_close_to_the_exact_search():
    ratios = []
    for seed in range(20):
        distances = blobs(10 + seed % 5, seed)[2]
        found, best = clustered_split(distances), exact_split(distances)
        assert found.sum() == len(distances) // 2
        ratios.append(float(distances.of_splits(found[None]) / distances.of_splits(best[None])))
    assert min(ratios) > 0.95
    assert np.mean(np.array(ratios) > 0.9999) >= 0.8


def test_a_large_greedy_tree_is_balanced_and_finds_the_families():
    family = np.random.default_rng(0).permutation(60) % 4
    tree = greedy_tree(blobs(60, centres=20 * np.eye(4)[family] + 40 * (family // 2)[:, None])[2])
    nodes = list_nodes(tree)
    assert sorted(leaves(tree)) == list(range(60))
    assert all(abs(len(left) - len(right)) <= 1 for _, (left, right) in nodes)
    assert all(len(set(family[side])) == 1 for node in nodes[1:3] for side in node.sides)


def test_the_naive_tree_and_a_users_list():
    assert grow(range(5), halves) == (((0, 1), 2), (3, 4))
    assert read_tree((("3",), (0, 2, 1)), np.arange(4)) == (3, ((0, 2), 1))


@pytest.mark.parametrize("classes", [2, 3, 5, 8, 10, 17])
def test_the_default_code_is_minimal_balanced_and_valid(classes):
    codebook = codes.similar_code(blobs(classes)[2], codes.fewest_bits(classes))
    assert codebook.shape == (classes, math.ceil(math.log2(classes)))
    assert ((2 * codebook.sum(0) - classes).abs() <= 1).all()
    names = np.arange(classes)
    assert codes.read_code(codes.spelled(codebook, names), names).equal(codebook)


def test_the_default_code_keeps_like_classes_together():
    twin = np.random.default_rng(0).permutation(8) // 2
    codebook = codes.similar_code(blobs(8, centres=20 * np.eye(4)[twin])[2], 3)
    assert all((codebook[twin == pair].int().diff(dim=0) != 0).sum() == 1 for pair in range(4))


@pytest.mark.parametrize(
    ("classes", "bits", "distance"), [(3, 3, 2), (10, 7, 3), (16, 7, 3), (10, 15, 8), (43, 10, 3)]
)
def test_longer_codes_are_as_far_apart_as_the_best_linear_ones(classes, bits, distance):
    codebook, names = codes.similar_code(blobs(classes)[2], bits), np.arange(classes)
    assert codes.read_code(codes.spelled(codebook, names), names).shape == (classes, bits)
    assert torch.pdist(codebook.float(), p=0).min() >= distance


def test_the_thesis_code():
    words = dict(codes.spelled(codes.thesis_code(10), np.arange(10)))
    assert (words[7], words[0], words[9]) == ("0001", "1110", "1001")
    assert len(set(words.values())) == 10


def test_a_node_is_judged_only_on_what_its_parent_got_right():
    targets, answers = np.array([0, 0, 1, 1, 2]), np.array([0, 1, 2, 1, 2])
    root, below = node_accuracies(list_nodes(((0, 1), 2)), np.array(list("abc")), targets, answers)
    assert (root.left, root.right, root.images, root.accuracy) == (["a", "b"], ["c"], 5, 0.8)
    assert (below.images, below.accuracy) == (3, 2 / 3)


def test_a_paired_interval_covers_the_truth_as_often_as_it_says():
    outcomes = np.random.default_rng(0).choice(3, (1000, 300), p=[0.9, 0.07, 0.03])
    intervals = [paired_difference(row != 2, row != 1)[1] for row in outcomes]
    assert 0.93 < np.mean([low < 0.04 < high for low, high in intervals]) < 0.98
