"""One frozen configuration per method. No torch here: the command line builds its flags from it."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from anasyn.errors import AnasynError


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
            raise AnasynError(f"{cls.name} has no paper preset. Name another method, such as eabs.")
        return cls(**cls.published | changes)

    @property
    def is_attacked(self) -> bool:
        """Whether it trains on adversarial examples."""
        return bool(vars(self).get("attack") or vars(self).get("attack_radius"))

    def __post_init__(self) -> None:
        if vars(self).get("attack") and vars(self).get("attack_radius"):
            raise AnasynError("Give attack or attack_radius, not both.")
        for field in fields(self):
            value = _frozen(getattr(self, field.name))
            object.__setattr__(self, field.name, value)
            if not _conforms(value, field.type):
                raise AnasynError(f"{field.name} must be {_describe(field.type)}, not {value!r}.")
            if isinstance(value, int | float) and not isinstance(value, bool):
                zero_allowed = field.name in self.may_be_zero
                if not math.isfinite(value) or value < 0 or (value == 0 and not zero_allowed):
                    bound = "0 or more" if zero_allowed else "above 0"
                    raise AnasynError(f"{field.name} must be {bound}, not {value!r}.")


def _conforms(value: object, kind: Any) -> bool:
    return bool(_validator(kind).isinstance_python(value, strict=True))


@functools.cache
def _validator(kind: Any) -> Any:
    from pydantic import TypeAdapter  # here, so that `--help` does not wait for it

    return TypeAdapter(kind).validator


def _describe(kind: Any) -> str:
    if get_origin(kind) in (Sequence, Mapping):
        return str(kind.__name__.lower())
    if get_args(kind):
        return " or ".join(map(_describe, get_args(kind)))
    return kind.__name__.removesuffix("Type") if isinstance(kind, type) else repr(kind)


def _frozen(value: Any) -> Any:
    """Lists, arrays and mappings as tuples, and paths as text: what a model's file gives back."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        value = list(value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True, kw_only=True)
class Autoencoders(Config):
    """Settings of the methods that train an autoencoder per group and search its latent space.

    The defaults are those of E-ABS.
    """

    may_be_zero: ClassVar = {"steps", "warp", "smoothing", "augment", "attack_radius", "hedge"}

    decoder: Literal["trunk", "paper"] = "trunk"
    """Small heads on one shared trunk, or the ABS authors' separate decoders."""
    latent_size: int | None = None
    """Dimensions of a latent."""
    width: int | None = None
    """Hidden units in each head of the trunk decoder, or channels in an atlas's lens."""
    warp: int | None = None
    """Dimensions of a latent that bend the drawing: 0 for none, 6 for affine, at most 30."""
    likelihood: Literal["pixels", "gain", "photo"] | None = None
    """Plain squared error; or with brightness and contrast free; or with shading, ink colour and
    the edges of the crop free too."""
    smoothing: float | None = None
    """Blur the error by this many pixels, so that a stroke may lie a little aside; 0 for none."""
    binary: bool = False
    """Threshold images at 0.5. abs and eabs then learn one energy scale per class."""
    prior_weight: float | None = None
    """Squared pixel error per nat: the weight of a latent's cost against its drawing's error."""
    kl: bool = True
    """Charge for the KL divergence from the Gaussian prior, in training and in the energy."""
    discriminator: bool = True
    """Train adversarial autoencoders, and add the discriminator's loss to the energy."""
    shared_encoder: bool = True
    """One encoder and one discriminator for all groups."""

    bank: int | None = None
    """Prior samples from which a search picks its start. A group of many classes has more."""
    exact_bank: bool = False
    """Compare with the bank's drawings in all pixels, not in their leading principal axes."""
    steps: int = 4
    """Steps of descent."""
    descent: Literal["newton", "adam"] = "newton"
    """Quasi-Newton steps, or the ABS authors' Adam."""
    encoder: bool = True
    """Let the encoder's output compete with the bank as the start."""
    variances: bool = False
    """Fit the variances of the latent as well as its mean."""
    compiled: bool = False
    """Compile the descent, and on a GPU replay it as a CUDA graph. The first call is slow."""
    half: bool = False
    """Descend in 16-bit floats, and search close calls again in 32. It is meant for GPUs."""

    updates: int | None = None
    """Weight updates in training."""
    learning_rate: float = 4e-3
    """Adam's peak rate."""
    augment: float | None = None
    """Strength of the random turns, shifts and stretches in training; 0 for none."""
    discriminative: bool = True
    """Add cross-entropy over the searched energies to the loss."""
    attack_radius: float = 0.0
    """Train on adversarial examples of this radius: L2, or Linf if binary; 0 for none."""
    attack: str | None = None
    """Train on adversarial examples under this threat, such as l2:1.5 or linf:8/255."""
    attack_steps: int = 1
    """Steps of PGD for each adversarial example in training."""
    rivals: int | None = None
    """The nearest wrong groups that an image's own must beat in training, and under its attack."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.kl or self.discriminator):
            raise AnasynError("A latent needs a cost: switch on kl, discriminator or both.")
        if self.is_attacked and not self.discriminative:
            raise AnasynError(
                "attack_radius, like attack, needs the discriminative loss: switch that on."
            )
        if self.binary and self.likelihood not in (None, "pixels"):
            raise AnasynError(f"A binary model cannot have the likelihood {self.likelihood}.")
        if self.smoothing and (self.binary or self.likelihood not in (None, "pixels")):
            raise AnasynError("smoothing is for the likelihood pixels, and not for a binary model.")


_PUBLISHED = {
    "decoder": "paper",
    "latent_size": 8,
    "warp": 0,
    "smoothing": 0.0,
    "likelihood": "pixels",
    "prior_weight": 1.0,
    "bank": 8000,
    "exact_bank": True,
    "steps": 50,
    "descent": "adam",
    "learning_rate": 3e-3,
}
_PUBLISHED_EABS = _PUBLISHED | {"kl": False, "variances": True}


@dataclass(frozen=True, kw_only=True)
class Flat(Autoencoders):
    """Settings of the methods with one decoder per class."""

    shortlist: int | Literal["auto", "all"] = "auto"
    """Descend only for this many classes, those that the bank ranks best. auto takes the classes
    that come close to the best."""


@dataclass(frozen=True, kw_only=True)
class ABS(Flat):
    """Analysis by synthesis (Schott et al. 2018): a variational autoencoder per class."""

    name: ClassVar = "abs"
    published: ClassVar = _PUBLISHED | {"shortlist": "all"}

    discriminator: bool = False
    shared_encoder: bool = False
    steps: int = 6
    encoder: bool = False
    discriminative: bool = False


@dataclass(frozen=True, kw_only=True)
class EABS(Flat):
    """E-ABS (Ju and Wagner 2020) as Rosenthal describes it: ABS with four changes."""

    name: ClassVar = "eabs"
    published: ClassVar = _PUBLISHED_EABS | {"shortlist": "all"}


@dataclass(frozen=True, kw_only=True)
class Tree(Autoencoders):
    """A binary E-ABS classifier at each node of a class tree (Rosenthal 2021, 2.1 to 2.3)."""

    name: ClassVar = "tree"
    published: ClassVar = _PUBLISHED_EABS | {"beam": 1}

    splits: str | Sequence[Any] = "greedy"
    """greedy, naive, or your own tree: a nested list of class names, or a JSON file with one."""
    shallow_latent_size: int | None = None
    """Dimensions of a latent at depths 1 and 2 of a tree. Deeper down, they fall to latent_size."""
    beam: int | None = None
    """The branches of a tree that are followed at each depth. With 1, an image has one path."""
    hedge: float = 0.0
    """In place of a beam, follow both branches where a node's margin is under this many nats."""


@dataclass(frozen=True, kw_only=True)
class Code(Autoencoders):
    """A binary E-ABS classifier for each bit of an output code (Rosenthal 2021, 2.4)."""

    name: ClassVar = "code"
    published: ClassVar = _PUBLISHED_EABS

    codebook: str | Sequence[Any] | Mapping[Any, Any] = "similar"
    """similar keeps like classes together, and thesis is figure 2.6's code. Your own is a mapping
    from class names to bits, a matrix with a row per sorted class, or a JSON file with either."""
    bits: int | None = None
    """Of the similar code. More than log2 of the number of classes make it error-correcting."""
    decoding: Literal["product", "hamming"] = "product"
    """By the product of the bits' likelihoods, or by the nearest codeword."""


@dataclass(frozen=True, kw_only=True)
class Latent(Autoencoders):
    """One decoder, whose latent space has a region for each class (Rosenthal 2021, chapter 3)."""

    name: ClassVar = "latent"
    published: ClassVar = _PUBLISHED | {
        "latent_size": 10,
        "bank": 800,
        "kl": False,
        "discriminative": False,
        "separation": 3.45,  # the means' distance, sqrt(2), over the 0.41 that table 3.2 implies
        "regulariser": "discriminator",
        "starts": 1,
    }

    separation: float = 8.5
    """The distance between two classes' means, in the prior's standard deviations."""
    regulariser: Literal["prior", "discriminator", "entropy"] = "prior"
    """What a latent costs in the search: the prior's own log-density, the closest class's
    discriminator, or the entropy over classes."""
    two_stage: bool = False
    """After training, fit each class's density to its images' latents, and use it as the prior."""
    starts: int = 3
    """Descents for each image, each from another class's region."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.variances or not self.shared_encoder:
            raise AnasynError("latent has one encoder, and fits no variances.")
        if self.regulariser == "discriminator" and not self.discriminator:
            raise AnasynError("That regulariser needs a model trained with discriminators.")


@dataclass(frozen=True, kw_only=True)
class Atlas(Config):
    """Linear charts for each class: an exact search, and so proved radii."""

    name: ClassVar = "atlas"
    may_be_zero: ClassVar = {"radius", "radius_weight", "attack_radius", "updates", "augment"}
    lens_settings: ClassVar = (
        *("pooling", "light", "width", "radius_weight"),
        *("attack_radius", "attack", "mirror", "clutter"),
    )
    """Those that only a trained lens has."""

    lens: Literal["auto", "shapes", "textures", "linear", "subspace"] = "auto"
    """What an atlas compares of an image. auto tries them all briefly, and takes the best."""
    pooling: Literal["max", "blend"] | None = None
    """In a lens. max is the more accurate, and blend proves wider radii."""
    light: bool | None = None
    """Let brightness and mean colour tell classes apart behind a trained lens."""
    width: int | None = None
    charts: int | None = None
    """Charts per class."""
    rank: int | None = None
    """Tangents per chart."""
    dimensions: int | None = None
    """Of the points that the lens gives, among which all charts lie."""
    start: str | None = None
    """A model, by file or name. An atlas is continued, with more pictures or new classes. Another
    method's decoders give the first charts."""
    likelihood: Literal["pixels", "gain", "photo"] | None = None
    radius: float | None = None
    """The L2 radius that an atlas trains to prove. Lower gives more accuracy, and 0 the most."""
    radius_weight: float | None = None
    """With no radius, how much accuracy a trained lens gives up for wider proofs."""
    attack_radius: float | None = None
    attack: str | None = None
    updates: int | None = None
    learning_rate: float = 5e-3
    augment: float | None = None
    mirror: bool | None = None
    """Train a lens on mirror images too."""
    clutter: bool | None = None
    """Train a lens on images that have been given each other's surroundings."""

    def __post_init__(self) -> None:
        super().__post_init__()
        is_trained = self.lens not in ("auto", "subspace")
        if is_trained and self.likelihood not in (None, "gain"):
            raise AnasynError("likelihood is for the lens subspace.")
        is_fixed = self.lens == "subspace" or (not is_trained and self.likelihood)
        if is_fixed and (given := [n for n in self.lens_settings if getattr(self, n) is not None]):
            raise AnasynError(f"{given[0]} is for a trained lens: shapes, textures or linear.")


SEARCH_SETTINGS = (
    *("bank", "exact_bank", "steps", "descent", "encoder", "variances", "compiled", "half"),
    *("shortlist", "beam", "hedge", "decoding", "regulariser", "starts"),
)
"""The settings that can change after training."""

CONFIGS: dict[str, type[Config]] = {
    config.name: config for config in (ABS, EABS, Tree, Code, Latent, Atlas)
}
DEFAULT_METHOD = "atlas"


def read_radius(text: str) -> float:
    """A number, or a fraction such as 8/255."""
    above, is_fraction, below = text.partition("/")
    try:
        return float(above) / (float(below) if is_fraction else 1)
    except (ValueError, ZeroDivisionError):
        raise AnasynError("A radius is a number or a fraction, such as 0.5 or 36/255.") from None


def as_flags(settings: Mapping[str, Any]) -> str:
    """As they would be typed on the command line."""

    def flag(name: str, value: Any) -> str:
        return f"--{'no-' * (not value)}{name}" if isinstance(value, bool) else f"--{name} {value}"

    return " ".join(flag(k.replace("_", "-"), v) for k, v in settings.items() if v is not None)


def config_type(method: str) -> type[Config]:
    """The configuration class of the method with this name."""
    if method not in CONFIGS:
        raise AnasynError(f"There is no method {method!r}. Use one of {', '.join(CONFIGS)}.")
    return CONFIGS[method]
