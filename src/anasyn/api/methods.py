"""The one table of methods."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anasyn.classifiers.base import Classifier
from anasyn.classifiers.flat import FlatClassifier
from anasyn.configs import ABS, EABS, Config
from anasyn.training.autoencoders import train_flat
from anasyn.training.run import Run


class Method(NamedTuple):
    classifier: type[Classifier]
    train: Callable[[Any, Run], Classifier]


METHODS: dict[type[Config], Method] = {
    ABS: Method(FlatClassifier, train_flat),
    EABS: Method(FlatClassifier, train_flat),
}
