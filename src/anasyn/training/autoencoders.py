"""Train one autoencoder per group, for any decision."""

from dataclasses import replace

from anasyn.classifiers.files import SavedModel
from anasyn.data.images import to_unit
from anasyn.grouping.groups import Grouping
from anasyn.pipelines.assembly import searching_pipeline
from anasyn.pipelines.searching import SearchingPipeline
from anasyn.search.bank import check_bank_fits
from anasyn.specs import Blueprint, TrainingSpec
from anasyn.training.loop import optimise
from anasyn.training.objectives import AutoencoderObjective
from anasyn.training.run import Run

WHITENED = dict.fromkeys(("fine.weight", "coarse.weight", "blocks.0.weight"), 5.0)
"""The convolutions of an encoder that must tell many classes apart take Muon's step."""


def train_autoencoders(blueprint: Blueprint, run: Run) -> SavedModel:
    """Not yet calibrated."""
    pipeline = searching_pipeline(blueprint, run.seed)
    train_generator(pipeline, pipeline.decision.grouping, run)
    # One encoder for each class would double the file, so they are kept only if the search asks.
    if not (pipeline.search_spec.encoder or pipeline.generator.spec.shared_encoder):
        pipeline.generator.encoders = None
        blueprint = replace(blueprint, constants={**blueprint.constants, "has_encoder": False})
    return SavedModel(blueprint, pipeline.state_dict(), {})


def train_generator(pipeline: SearchingPipeline, grouping: Grouping, run: Run) -> None:
    """Each group's decoder is trained against its rivals in the same contest."""
    generator, spec = pipeline.generator, pipeline.blueprint.spec(TrainingSpec)
    check_bank_fits(generator, pipeline.search_spec)
    generator.start_from(to_unit(run.train.spread_sample()))
    pipeline.to(run.device)
    objective = AutoencoderObjective(pipeline, spec, grouping, run.sampler(grouping))
    whitened = WHITENED if generator.spec.encoder_blocks else None
    optimise(generator, objective, run, spec, whitened=whitened)
    pipeline.eval()
    generator.finish_from(to_unit(some).flatten(1).to(run.device) for some in run.train.by_class())
