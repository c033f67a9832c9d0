"""What the parts of a model are built from: typed, complete, and with nothing left to choose.

A field that users can set is documented in `configs.py`. The others are *constants*. A model's file
records them, so their defaults here can change without changing any saved model.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from numpy.typing import NDArray
from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError
from pydantic.dataclasses import dataclass

from anasyn.configs import Config
from anasyn.data.images import Shape
from anasyn.errors import AnasynError

Spec = TypeVar("Spec")
LatentSize = Annotated[int, Field(gt=0, le=1024)]

MAX_STEPS = 10_000
"""200 times the published search. Beyond it, a slip of the pen would look like a hang."""
CHECKED = ConfigDict(strict=True, allow_inf_nan=False)


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class LikelihoodSpec:
    likelihood: Literal["pixels", "gain", "photo"]
    binary: bool = False
    smoothing: Annotated[float, Field(ge=0)] = 0.0
    sharp_share: Annotated[float, Field(gt=0, le=1)] = 0.15
    """Along each axis, smoothing leaves this much of an image as it is, and so can be undone."""
    target_length: PositiveFloat = 10.0
    """Of a target under a free gain. It puts the energies on the scale of handwriting's."""
    noise: PositiveFloat = 0.002
    """Contrast below this per pixel, half a grey level, is not amplified."""
    blur: PositiveFloat = 0.1
    """A photo's shading is a Gaussian blur of this deviation, as a share of its side."""
    min_blur: PositiveFloat = 1.5
    """In pixels. A narrower blur would take the strokes of a tiny image for shading."""
    window: PositiveFloat = 0.25
    """The deviation of the Gaussian by which a photo's edges count less, as a share of its side."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class ChartsSpec(LikelihoodSpec):
    charts: PositiveInt
    rank: PositiveInt
    dimensions: PositiveInt


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class LensSpec:
    lens: Literal["shapes", "textures", "linear"]
    pooling: Literal["max", "blend"]
    light: bool
    width: Annotated[int, Field(gt=2)]
    dimensions: PositiveInt
    stride: PositiveInt
    """Of the first convolution."""
    min_grid: PositiveInt = 4
    """Maps with no longer side are not pooled again, or they would lose where things lie."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class NetworkSpec(LikelihoodSpec):
    decoder: Literal["trunk", "paper"]
    latent_size: LatentSize
    shallow_latent_size: LatentSize = 1
    width: PositiveInt
    warp: Annotated[int, Field(ge=0, le=30)]
    prior_weight: PositiveFloat
    kl: bool
    discriminator: bool
    shared_encoder: bool
    regulariser: Literal["prior", "discriminator", "entropy"] = "prior"
    two_stage: bool = False

    patch: Annotated[int, Field(gt=0, le=128)]
    """The side of the patch of pixels that one cell of the trunk decoder's grid becomes."""
    features: PositiveInt = 24
    hidden: PositiveInt = 32
    """Channels on that grid, before and after the first convolution. They set a search's cost."""
    shared_features: bool
    """Whether the layer that draws those features differs between groups only in its bias."""
    feature_bias_rate: PositiveFloat
    """A factor on that bias, and so on how fast Adam moves it."""
    selector_size: Annotated[int, Field(ge=0, le=1024)] = 0
    """Dimensions in which the encoder names a class, and a group's latent chooses among its own."""
    key_length: PositiveFloat = 6.0
    """A selector of length 1, which costs half a nat, can then tell a class from most others."""
    blended_templates: PositiveInt = 4
    """Those that match a selector best. With a few, a descent can pass from a class to the next."""
    template_rate: PositiveFloat = 6.0
    """A factor on a class's template, which is drawn too seldom to learn at the common rate."""
    graded_latents: bool = False
    """Whether latents below a tree's shallow nodes shrink with their groups, and not at once."""
    warp_amount: PositiveFloat = 0.06
    """The first deviation of a warp's moves, where an image spans 2: about a pixel in 32."""
    has_encoder: bool = True
    encoder_channels: PositiveInt = 32
    encoder_blocks: Annotated[int, Field(ge=0, le=8)] = 0
    """Residual convolutions at each of its two scales."""
    encoder_width: PositiveInt
    shared_head: bool
    """Whether the encoder's last layer differs between groups only in its bias."""
    min_log_deviation: float = -3.0
    max_log_deviation: float = 0.5
    """Of a posterior. Without a KL term, nothing else would stop its fall."""
    shared_discriminator: bool
    discriminator_width: PositiveInt = 64
    discriminator_weight: PositiveFloat = 4.0
    """Its loss is bounded near the prior, and needs this factor to weigh as much as the KL term."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class SearchSpec:
    bank: PositiveInt
    exact_bank: bool
    steps: Annotated[int, Field(ge=0, le=MAX_STEPS)]
    descent: Literal["newton", "adam"]
    encoder: bool
    variances: bool
    compiled: bool
    half: bool

    bank_dimensions: Annotated[int, Field(gt=0, le=1024)] = 64
    """Principal coordinates kept of each drawing in the bank. More hardly change its choice."""
    bank_growth: Annotated[float, Field(ge=0, le=1)] = 0.0
    """A group's bank grows with this power of the number of its classes."""
    bank_kept_share: Annotated[float, Field(ge=0.1, le=1)] = 0.9
    """As Schott et al. do, draw more samples than needed and drop the least likely."""
    shortlist_factor: Annotated[float, Field(gt=1)] = 1.45
    """The automatic shortlist takes the classes within this factor of the bank's best energy. An
    image near a boundary has its rivals that close, so the work goes where the doubt is."""
    start_factor: Annotated[float, Field(gt=1)] | None = None
    """If set, even a short list gets the encoder's starts, and is then cut by this factor."""
    max_shortlist: PositiveInt = 24
    """Bounds the cost of an image that every class redraws about equally badly."""
    nominees: PositiveInt = 8
    """An encoder that names classes gives this many a start, whatever their rank in the bank."""
    beam_gap: PositiveFloat = 20.0
    """In nats. A tree's beam drops a side that is so far behind, which halves the searches."""
    linearised_groups: PositiveInt = 32
    """Of more groups, only so many have their curvatures measured. The next ones borrow them."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class TrainingSpec:
    updates: int
    learning_rate: float
    augment: float
    radius: float = 0.0
    radius_weight: float = 0.0
    mirror: bool = False
    clutter: bool = False
    discriminative: bool = False
    contested_updates: int = 120
    """For each class, at the end of training. With many more, decoders learn the training images by
    heart, and hide their best latents from training's short search."""
    attack_radius: float = 0.0
    attack: str | None = None
    attack_steps: int = 1
    rivals: int = 1
    binary: bool = False


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """All that a model is, apart from its weights and its calibration."""

    config: Config
    """With every setting chosen."""
    constants: Mapping[str, Any]
    classes: NDArray[Any]
    shape: Shape

    def spec(self, kind: type[Spec]) -> Spec:
        settings = {name: value for name, value in vars(self.config).items() if value is not None}
        try:
            return kind(**{**self.constants, **settings})
        except ValidationError as error:
            raise AnasynError(describe_invalid(error)) from None

    def recording(self, *kinds: type, **constants: Any) -> Self:
        """With these constants, and with the defaults of all others that `kinds` have."""
        chosen = dataclasses.replace(self, constants={**self.constants, **constants})
        values = {name: value for kind in kinds for name, value in vars(chosen.spec(kind)).items()}
        fixed = {name: value for name, value in values.items() if name not in vars(self.config)}
        return dataclasses.replace(self, constants={**chosen.constants, **fixed})


def describe_invalid(error: ValidationError) -> str:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return f"{place} is missing."
    return f"{place} is {str(first['input'])[:30]}, but {first['msg'].removeprefix('Input ')}."
