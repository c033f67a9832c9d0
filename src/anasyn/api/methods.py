"""The one table of methods."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anasyn.classifiers.atlas import AtlasClassifier
from anasyn.classifiers.base import Classifier
from anasyn.classifiers.code import CodeClassifier
from anasyn.classifiers.flat import FlatClassifier
from anasyn.classifiers.latent import LatentClassifier
from anasyn.classifiers.tree import TreeClassifier
from anasyn.configs import ABS, EABS, Atlas, Code, Config, Latent, Tree
from anasyn.training.atlas import train_atlas
from anasyn.training.autoencoders import train_flat
from anasyn.training.contests import train_code, train_tree
from anasyn.training.latent import train_latent
from anasyn.training.run import Run


class Method(NamedTuple):
    classifier: type[Classifier]
    train: Callable[[Any, Run], Classifier]


METHODS: dict[type[Config], Method] = {
    ABS: Method(FlatClassifier, train_flat),
    EABS: Method(FlatClassifier, train_flat),
    Tree: Method(TreeClassifier, train_tree),
    Code: Method(CodeClassifier, train_code),
    Latent: Method(LatentClassifier, train_latent),
    Atlas: Method(AtlasClassifier, train_atlas),
}
