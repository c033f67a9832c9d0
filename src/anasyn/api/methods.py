"""The one table of methods."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anasyn.classifiers.atlas import AtlasClassifier
from anasyn.classifiers.base import Classifier
from anasyn.classifiers.flat import FlatClassifier
from anasyn.configs import ABS, EABS, Atlas, Config
from anasyn.training.atlas import train_atlas
from anasyn.training.autoencoders import train_flat
from anasyn.training.run import Run


class Method(NamedTuple):
    classifier: type[Classifier]
    train: Callable[[Any, Run], Classifier]


METHODS: dict[type[Config], Method] = {
    ABS: Method(FlatClassifier, train_flat),
    EABS: Method(FlatClassifier, train_flat),
    Atlas: Method(AtlasClassifier, train_atlas),
}
