"""One table for each data set: our models beside two CNNs, all measured in the same way."""

import shlex
from typing import NamedTuple

import cyclopts
import numpy as np
import torch
from PIL import Image
from torch import nn

import anasyn
from anasyn.api.loading import SHIPPED
from anasyn.cli.app import app as command_line
from anasyn.cli.settings import configure
from anasyn.configs import config_type
from anasyn.data.images import read_all, to_unit
from anasyn.data.splits import Split
from benchmarks import rivals
from benchmarks.common import (
    AS_SHIPPED,
    accuracy,
    attacked,
    budget,
    evaluate,
    images_per_second,
    load_data,
    trained,
)
from benchmarks.tables import Table, percent


class Protocol(NamedTuple):
    threat: str
    attacked: int
    minutes: float
    """The most that any row trains, on one core of the table's processor. A CNN uses all of it."""
    cnn_attack: tuple[float, int]
    """The L2 radius and the steps of the adversarial CNN's training."""
    strangers: tuple[str, ...]


PROTOCOLS = {
    "mnist": Protocol("l2:1.5", 2000, 45, (2.0, 10), ("fashion-mnist", "hands", "steel")),
    "svhn-resplit": Protocol("l2:0.5", 1000, 33, (0.5, 3), ("gtsrb-third", "hands", "steel")),
    "gtsrb-third": Protocol("l2:0.5", 1000, 9, (0.5, 3), ("svhn-resplit", "hands", "steel")),
    "cifar10": Protocol("l2:36/255", 1000, 24, (36 / 255, 3), ("svhn-resplit", "hands", "steel")),
    "omniglot": Protocol("l2:0.5", 1000, 15, (0.5, 3), ("fashion-mnist", "hands", "steel")),
}
STRANGERS_EACH, KEPT = 400, 0.95


def model_of(row: str, train: Split, protocol: Protocol) -> tuple[nn.Module, float | None, str]:
    """The model, its minutes of training, and its budget."""
    if row in SHIPPED:
        return anasyn.load(row), None, AS_SHIPPED
    if row in rivals.NAMES:
        module = rivals.load(row, train, protocol.minutes, *protocol.cnn_attack)
        return module, protocol.minutes, f"{protocol.minutes:g} minutes"
    given = command_line.parse_args(["train", "DATA", "--method", *shlex.split(row)])[1].kwargs
    config = configure(config_type(given["method"]), given.get("settings"), paper=False)
    model, taken = trained(train, config)
    return model, taken / 60, budget(model)


def strangeness(module: nn.Module, images: torch.Tensor) -> np.ndarray:
    """A CNN has no such score, and its largest logit stands in for one."""
    if isinstance(module, anasyn.Classifier):
        return module.classify(images).novelty
    return -rivals.largest_logits(module, images)


def strangers_caught(module: nn.Module, test: Split, sources: tuple[str, ...]) -> float:
    """Of other sets' test images, at the threshold that keeps `KEPT` of this set's."""
    rng, pictures = np.random.default_rng(0), []
    for name in sources:
        images = to_unit(load_data(name).test.images)
        chosen = (255 * images[rng.permutation(len(images))[:STRANGERS_EACH]]).round().byte()
        pictures += map(Image.fromarray, chosen.permute(0, 2, 3, 1).squeeze(3).numpy())
    ordinary = strangeness(module, test.images[rng.permutation(len(test))[:2000]])
    strange = strangeness(module, read_all(pictures, test.shape))
    return float((strange > np.quantile(ordinary, KEPT)).mean())


def main(
    data: str,
    *rows: str,
    attack: str | None = None,
    limit: int | None = None,
    minutes: float | None = None,
) -> None:
    """A row is a shipped model, a rival, or a method with its flags: "atlas --radius 0.5".

    Another `attack` than the data's own has a table of its own. On another processor, give the
    rivals as many `minutes` as the slowest of our rows took there.
    """
    (train, test, _), protocol = load_data(data), PROTOCOLS[data]
    protocol = protocol._replace(minutes=minutes or protocol.minutes)
    threat, limit = attack or protocol.threat, limit or protocol.attacked
    name = f"{data}-{anasyn.Threat.parse(attack).norm}" if attack else data
    columns = "accuracy", "proved", "attacked", "flagged", "strangers rejected", "images/s"
    table = Table(name, "model", "training (minutes)", *columns)
    for row in rows:
        module, taken, spent = model_of(row, train, protocol)
        robust, proved, flagged = attacked(module, test, threat, limit)
        table.add(
            *(f"`{row}`", taken, accuracy(evaluate(module, test), 2), proved, robust, flagged),
            percent(strangers_caught(module, test, protocol.strangers)),
            images_per_second(module, test.images[:2000]),
            sample=f"{len(test):,} test images, {limit:,} of them attacked at {threat}",
            budget=spent,
        )


if __name__ == "__main__":
    cyclopts.run(main)
