"""Start from a trained model: above all, continue an atlas with more pictures or new classes."""

from dataclasses import replace

import numpy as np
import torch

from anasyn.classifiers.classifier import Classifier
from anasyn.configs import Atlas, Config, as_flags
from anasyn.data.labels import are_among, positions_in, some_of
from anasyn.data.splits import Split
from anasyn.errors import AnasynError
from anasyn.lenses.base import Lens
from anasyn.pipelines.atlas import AnyLens, AtlasPipeline

UPDATE_SHARE = 0.3
"""Of a fresh run's updates. The lens is most of what there is to learn."""
BUILT_IN = ("lens", "pooling", "light", "width", "charts", "rank", "dimensions", "likelihood")
"""The settings that the weights rest on."""
GOALS = ("radius", "radius_weight", "attack_radius", "attack")


def checked_start(
    model: Classifier | None, config: Config, data: Split
) -> tuple[Classifier | None, Classifier | None]:
    """The model as one whose decoders give the first charts, or else as an atlas to continue."""
    if model is None or not isinstance(config, Atlas):
        return None, None
    if isinstance(model.config, Atlas):
        _check_continuable(model, config, data)
        return None, model
    same_classes = model.classes.tolist() == np.unique(data.labels).tolist()
    if not (model.pipeline.draws_each_class and same_classes and model.shape == data.shape):
        raise AnasynError(
            "start must be an atlas; or an abs, eabs, tree or latent model of the same classes and "
            "image size, with the likelihood pixels."
        )
    if config.lens not in ("auto", "subspace"):
        raise AnasynError("Decoders can only start an atlas with the lens subspace.")
    replace(config, lens="subspace")  # refuses the settings of a trained lens
    return model, None


def validation_seed(earlier: Classifier | None, seed: int) -> int:
    """Images draw their lots from it, so under the earlier model's, the same ones are held out."""
    return earlier.record.validation_seed if earlier and earlier.record else seed


def _check_continuable(earlier: Classifier, config: Atlas, data: Split) -> None:
    if earlier.held_out_by_position:
        raise AnasynError(
            "That atlas dates from 0.2.0 or earlier, and cannot tell which images it has seen. "
            "Train a new one, without start."
        )
    if earlier.shape != data.shape:
        raise AnasynError(f"start takes {earlier.shape} images, but these are {data.shape}.")
    if len(lacking := earlier.classes[~are_among(np.unique(data.labels), earlier.classes)]):
        raise AnasynError(
            f"start knows classes that the data lacks: {some_of(lacking)}. Give it their pictures "
            "too, or it would forget them."
        )
    for name in BUILT_IN:
        if getattr(config, name) not in (None, "auto", value := getattr(earlier.config, name)):
            built = as_flags({name: value}) or f"no --{name}"
            raise AnasynError(f"start was built with {built}, which cannot change.")
    inherited(config, earlier)  # refuses settings that its lens does not have


def inherited(config: Atlas, earlier: Classifier) -> Atlas:
    """With the earlier model's settings in place of those left open, except for the updates."""
    left_open = {name for name, value in vars(config).items() if value in (None, "auto")}
    settings = {name: getattr(earlier.config, name) for name in left_open - {"updates"}}
    if config.radius is not None or config.is_attacked:  # it replaces the earlier goal
        settings = {name: value for name, value in settings.items() if name not in GOALS}
    return replace(config, **settings)


def take_lens(lens: Lens, earlier: Classifier) -> None:
    lens.load_state_dict(earlier.pipeline.get_submodule("lens").state_dict())


@torch.no_grad()
def take_charts(atlas: AtlasPipeline[AnyLens], earlier: Classifier) -> None:
    """Those of the classes that the earlier model knows."""
    class_ids = positions_in(atlas.blueprint.classes, earlier.classes)
    for name, weight in atlas.charts.named_parameters():
        known = earlier.pipeline.get_parameter(f"charts.{name}")
        by_class = (-1, atlas.charts.each)
        weight.unflatten(0, by_class)[class_ids] = known.unflatten(0, by_class).to(weight)
