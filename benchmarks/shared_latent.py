"""The thesis's shared latent space (tables 3.1 and 3.2, figures 3.1 and 3.2), and its cures."""

from dataclasses import replace

import cyclopts
import torch
from matplotlib.figure import Figure
from torch import Tensor

import anasyn
from anasyn import Latent
from anasyn.report.figures import save_figure, show
from anasyn.seeds import stream
from benchmarks.common import (
    BRIEF,
    PICTURES,
    accuracy,
    attacked,
    budget,
    evaluate,
    load_data,
    trained,
)
from benchmarks.tables import Table, percent

app = cyclopts.App()


def ends(model: anasyn.Classifier, images: Tensor) -> Tensor:
    """The latent at which each image's one descent ends."""
    found = model.pipeline.decision.search(model.pipeline.searcher, images)
    return (
        found.states[found.searched]
        + model.pipeline.generator.centres[found.searched.nonzero()[:, 1]]
    )


@app.command
def failure(updates: int = 2000, images: int = 2000) -> None:
    """The model as published, under each of its two regularisers."""
    train, test, _ = load_data("mnist")
    published, _ = trained(train, Latent.paper(updates=updates))
    test = test[torch.randperm(len(test), generator=stream(0, "sample"))[:images]]
    x, y, generator = (
        test.images.flatten(1) / 255,
        torch.tensor(test.labels).long(),
        published.pipeline.generator,
    )
    prior = generator.centres[y] + torch.randn(len(y), generator.latent_size, generator=stream("z"))
    # The thesis's means are sqrt(2) apart. In its units a density is higher by this logarithm.
    units = generator.latent_size * torch.tensor(published.config.separation / 2**0.5).log()
    stages = "encoder", "+ sample", "+ descent"
    likelihoods = (f"log p(z): {stage}" for stage in ("prior", *stages))
    table = Table("latent-failure", "regulariser", *stages, "switches", *likelihoods)
    for regulariser in ("discriminator", "entropy"):
        model = published.with_search(regulariser=regulariser)
        with torch.no_grad():
            points = [generator.locate(x)[0], ends(model.with_search(steps=0), x), ends(model, x)]
        best = [generator.log_likelihoods(some).max(1) for some in (prior, *points)]
        table.add(
            regulariser,
            *(percent((stage.indices == y).float().mean()) for stage in best[1:]),
            percent((best[2].indices != best[3].indices).float().mean()),
            *(float(stage.values.mean() + units) for stage in best),
            sample=f"{len(y):,} test images",
            budget=budget(model),
        )
        figure = _draw(model, x, y, prior, points[0], points[2])
        save_figure(figure, PICTURES / f"latent-{regulariser}.png")


def _draw(model: anasyn.Classifier, x: Tensor, y: Tensor, *clouds: Tensor) -> Figure:
    figure = Figure(figsize=(12, 2.8), layout="constrained")
    *panels, pictures = figure.subplots(1, 4, width_ratios=(1, 1, 1, 2))
    for axes, cloud, name in zip(panels, clouds, ("prior", "encoder", "descent"), strict=True):
        # Class y's mean lies along axis y, so a latent above the diagonal is in a wrong region.
        own = cloud.gather(1, y[:, None])
        axes.scatter(own, cloud.scatter(1, y[:, None], -torch.inf).amax(1), c=y, cmap="tab10", s=2)
        axes.axline((0, 0), slope=1, color="black", linewidth=0.8)
        axes.set(title=name, xlim=(-3, 6), ylim=(-3, 6), xlabel="along its own class", aspect=1)
    panels[0].set_ylabel("along the nearest other")
    generator, origin = model.pipeline.generator, torch.tensor([0])
    rows = [
        x[:10],
        *(generator.draw(c[None, :10] - generator.centres[0], origin)[0] for c in clouds[1:]),
    ]
    sheet = torch.stack(rows).view(3, 10, 28, 28).permute(0, 2, 1, 3).reshape(1, 84, 280)
    show(pictures, sheet.numpy(), "images; drawn from the encoder's latent; after the descent")
    return figure


@app.command
def cures(updates: int = 1000, limit: int = 1000) -> None:
    """Short runs that add one remedy at a time, judged on images held out of the training split."""
    whole = load_data("mnist").train
    train, held = (whole[part] for part in whole.hold_out(0.04, seed=1))
    cure = Latent(updates=updates)
    untrained = replace(cure, discriminative=False)
    variants = {
        "none: close means, closest discriminator": (
            replace(untrained, separation=3.45, kl=False),
            {"starts": 1, "regulariser": "discriminator"},
        ),
        "far means, the prior's log-density": (untrained, {"starts": 1}),
        "+ three starts": (untrained, {}),
        "+ training through the search (the default)": (cure, {}),
        "+ the second stage": (replace(cure, two_stage=True), {}),
    }
    table = Table("latent-cures", "remedy", "accuracy", "with no encoder", "L2 1.5, brief attack")
    for name, (config, search) in variants.items():
        model: anasyn.Classifier = trained(train, config)[0].with_search(**search)
        clean = (evaluate(some, held) for some in (model, model.with_search(encoder=False)))
        robust = attacked(model, held, "l2:1.5", limit, preset=BRIEF)[0]
        sample = f"{len(held):,} images held out of the training split, {limit:,} attacked"
        table.add(name, *map(accuracy, clean), robust, sample=sample, budget=budget(model))


if __name__ == "__main__":
    app()
