"""Speed beside the CNN that a user would pick, and beside the ABS authors' search. Run it alone."""

from statistics import median

import cyclopts
import torch
from torch import Tensor, nn

import anasyn
from anasyn import Classifier
from anasyn.api.loading import SHIPPED
from benchmarks import rivals
from benchmarks.common import (
    AS_SHIPPED,
    images_per_second,
    labels_of,
    load_data,
    rate,
    trained,
)
from benchmarks.plain_abs import PlainABS
from benchmarks.tables import Table

app = cyclopts.App()

COLUMNS = "`predict`", "times the CNN", "`classify`", "`certify`", "one image (ms)"
UNTRAINED = "untrained, which changes no time"


def one_image(module: nn.Module, images: Tensor) -> float:
    """In milliseconds."""
    each = images[:100, None]
    return 1000 / rate(lambda: [labels_of(module, image) for image in each], len(each))


def add_rows(table: Table, models: dict[str, Classifier], images: Tensor, spent: str) -> float:
    """Returns the CNN's rate. It is timed before and after each model, since a machine drifts."""
    first = next(iter(models.values()))
    cnn = rivals.cnn(first.shape, len(first.classes)).eval().requires_grad_(False).to(first.device)
    sample, rates = f"{len(images):,} test images", [images_per_second(cnn, images)]
    for name, model in models.items():
        speed = images_per_second(model, images)
        rates.append(images_per_second(cnn, images))
        proves = model.pipeline.certified_norms
        table.add(
            *(name, speed, speed / median(rates[-2:])),
            rate(lambda m=model: m.classify(images), len(images)),
            rate(lambda m=model: m.certify(images), len(images)) if proves else None,
            one_image(model, images),
            sample=sample,
            budget=spent,
        )
    cells = median(rates), 1, None, None, one_image(cnn, images)
    table.add("`cnn`", *cells, sample=sample, budget=UNTRAINED)
    return median(rates)


@app.command
def shipped(*names: str, device: str = "cpu", compiled: bool = False, half: bool = False) -> None:
    """On the MNIST test images."""
    images, models = load_data("mnist").test.images.to(device), {}
    for name in names or SHIPPED:
        model = anasyn.load(name, device=device)
        searches = (compiled or half) and model.pipeline.searches_latents
        models[f"`{name}`"] = model.with_search(compiled=compiled, half=half) if searches else model
    table = Table(f"speed-{device}", "model", *COLUMNS)
    cnn_rate = add_rows(table, models, images, AS_SHIPPED)

    plain, batch = PlainABS(device), images[: 100 if device == "cpu" else 1000] / 255
    speed, alone = (rate(lambda x=x: plain.predict(x), len(x)) for x in (batch, batch[:1]))
    cells = speed, speed / cnn_rate, None, None, 1000 / alone
    table.add("plain ABS", *cells, sample=f"{len(batch):,} test images", budget=UNTRAINED)


@app.command
def lenses(data: str, *names: str, updates: int | None = None) -> None:
    """The default atlas for a data set, and one behind each of these lenses."""
    train, test, _ = load_data(data)
    default = trained(train, anasyn.Atlas(updates=updates))[0]
    models = {f"the default (`{default.config.lens}`)": default}
    for name in names:
        models[f"`--lens {name}`"] = trained(train, anasyn.Atlas(lens=name, updates=updates))[0]
    images = torch.cat([test.images] * max(1, 2000 // len(test)))
    add_rows(Table(f"speed-{data}", "model", *COLUMNS), models, images, "the defaults")


if __name__ == "__main__":
    app()
