"""One frozen configuration per method. No torch here: the command line builds its flags from it."""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from anasyn.errors import AnasynError

Shortlist = int | Literal["all"]


@dataclass(frozen=True, kw_only=True)
class Config:
    """What all methods' settings share. A setting left at `None` is chosen from the data."""

    name: ClassVar[str]
    published: ClassVar[dict[str, Any]] = {}
    """The settings of `--preset paper`."""
    may_be_zero: ClassVar[set[str]] = set()

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The objective and search as published."""
        if not cls.published:
            raise AnasynError(
                f"{cls.name} has no paper preset. Name a method that has: abs or eabs."
            )
        return cls(**cls.published | changes)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not _conforms(value, field.type):
                raise AnasynError(f"{field.name} must be {_describe(field.type)}, not {value!r}.")
            if isinstance(value, int | float) and not isinstance(value, bool):
                zero_allowed = field.name in self.may_be_zero
                if not math.isfinite(value) or value < 0 or (value == 0 and not zero_allowed):
                    bound = "0 or more" if zero_allowed else "above 0"
                    raise AnasynError(f"{field.name} must be {bound}, not {value!r}.")


def _conforms(value: object, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_args(kind):
        return any(_conforms(value, option) for option in get_args(kind))
    if isinstance(value, bool):
        return kind is bool
    return isinstance(value, int | float if kind is float else kind)


def _describe(kind: Any) -> str:
    if get_args(kind):
        return " or ".join(map(_describe, get_args(kind)))
    return kind.__name__.removesuffix("Type") if isinstance(kind, type) else repr(kind)


@dataclass(frozen=True, kw_only=True)
class Autoencoders(Config):
    """Settings of the methods that train an autoencoder per group and search its latent space."""

    may_be_zero: ClassVar = {"steps", "augment", "attack_radius"}

    decoder: Literal["trunk", "paper"] = "trunk"
    """Small heads on one shared trunk, or the ABS authors' separate decoders."""
    latent_size: int | None = None
    """Dimensions of a latent."""
    width: int | None = None
    """Hidden units in each head of the trunk decoder."""
    binary: bool = False
    """Threshold images at 0.5, and learn one energy scale per class."""
    prior_weight: float | None = None
    """Squared pixel error per nat: the weight of a latent's cost against its drawing's error."""
    kl: bool = True
    """Charge for the KL divergence from the Gaussian prior, in training and in the energy."""
    discriminator: bool = False
    """Train adversarial autoencoders, and add the discriminator's loss to the energy."""
    shared_encoder: bool = False
    """One encoder and one discriminator for all classes."""

    bank: int | None = None
    """Prior samples per class from which a search picks its start."""
    steps: int = 6
    """Steps of descent."""
    descent: Literal["newton", "adam"] = "newton"
    """Quasi-Newton steps, or the ABS authors' Adam."""
    encoder: bool = False
    """Let the encoder's output compete with the bank as the start."""
    variances: bool = False
    """Fit the variances of the latent as well as its mean."""
    shortlist: Shortlist = "all"
    """Descend only for this many classes, those that the bank ranks best."""

    updates: int | None = None
    """Weight updates in training."""
    learning_rate: float = 4e-3
    """Adam's peak rate."""
    augment: float = 0.5
    """Strength of the random turns, shifts and stretches in training; 0 for none."""
    discriminative: bool = False
    """Add cross-entropy over the searched energies to the loss."""
    attack_radius: float = 0.0
    """Radius of the adversarial examples in that loss: L2, or Linf if binary; 0 for none."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.kl or self.discriminator):
            raise AnasynError("A latent needs a cost: switch on kl, discriminator or both.")
        if self.attack_radius and not self.discriminative:
            raise AnasynError("attack_radius needs the discriminative loss: switch that on.")

    @property
    def exact_bank(self) -> bool:
        """The published search, which descends with Adam, also looks up in full pixel space."""
        return self.descent == "adam"


_PUBLISHED_ABS = {
    "decoder": "paper",
    "latent_size": 8,
    "prior_weight": 1.0,
    "bank": 8000,
    "steps": 50,
    "descent": "adam",
    "shortlist": "all",
    "learning_rate": 3e-3,
}


@dataclass(frozen=True, kw_only=True)
class ABS(Autoencoders):
    """Analysis by synthesis (Schott et al. 2018): a variational autoencoder per class."""

    name: ClassVar = "abs"
    published: ClassVar = _PUBLISHED_ABS


@dataclass(frozen=True, kw_only=True)
class EABS(Autoencoders):
    """E-ABS (Ju and Wagner 2020) as Rosenthal describes it: ABS with four changes."""

    name: ClassVar = "eabs"
    published: ClassVar = _PUBLISHED_ABS | {"kl": False, "variances": True}

    discriminator: bool = True
    shared_encoder: bool = True
    steps: int = 4
    encoder: bool = True
    discriminative: bool = True


@dataclass(frozen=True, kw_only=True)
class Atlas(Config):
    """Linear charts for each class: an exact search, and so proved radii."""

    name: ClassVar = "atlas"
    may_be_zero: ClassVar = {"radius", "updates", "augment"}

    charts: int | None = None
    """Charts per class."""
    rank: int | None = None
    """Tangents per chart."""
    dimensions: int | None = None
    """Of the subspace in which all charts lie."""
    start: str | None = None
    """An abs or eabs model, by file or name, whose decoders give the first charts."""
    radius: float | None = None
    """The L2 radius to train for. Lower gives more clean accuracy."""
    updates: int | None = None
    learning_rate: float = 5e-3
    augment: float = 0.5


SEARCH_SETTINGS = ("bank", "steps", "descent", "encoder", "variances", "shortlist")
"""The settings that can change after training."""

CONFIGS: dict[str, type[Config]] = {config.name: config for config in (ABS, EABS, Atlas)}
DEFAULT_METHOD = "atlas"


def config_type(method: str) -> type[Config]:
    """The configuration class of the method with this name."""
    if method not in CONFIGS:
        raise AnasynError(f"There is no method {method!r}. Use one of {', '.join(CONFIGS)}.")
    return CONFIGS[method]
