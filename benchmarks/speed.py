"""Accuracy and speed of the shipped models on the MNIST test set, against the plain baseline."""

from statistics import median

import cyclopts
import torch
from torch.utils.flop_counter import FlopCounterMode

import anasyn
from anasyn.api.loading import SHIPPED
from benchmarks.common import AS_SHIPPED, accuracy, evaluate, load_data, seconds
from benchmarks.plain_abs import PlainABS
from benchmarks.tables import Table, percent

OTHER_SEARCHES = {"mnist-eabs": [{"shortlist": "all"}], "mnist-latent": [{"encoder": False}]}
MIN_SECONDS = 3
"""A fast model is timed several times, and the median is taken."""


def main(*models: str, device: str = "cpu", compiled: bool = False, half: bool = False) -> None:
    test = load_data("mnist").test
    images = (test.images[:1000] / 255).to(device)

    square = torch.randn(2048, 2048, device=device)
    peak = 2 * 2048**3 / min(seconds(lambda: square @ square) for _ in range(6))

    plain, batch = PlainABS(device), images[: 100 if device == "cpu" else 1000]
    plain_alone = median(seconds(lambda: plain.predict(images[:1])) for _ in range(5))
    plain_rate = len(batch) / min(seconds(lambda: plain.predict(batch)) for _ in range(2))

    columns = "searches", "images/s", "ratio", "one image (ms)", "its ratio", "share of that rate"
    table = Table(f"speed-{device}", "model", "accuracy", *columns)
    about = {"sample": f"{len(test):,} test images", "budget": AS_SHIPPED}
    table.add("plain baseline", None, 10, plain_rate, 1, 1000 * plain_alone, 1, None, **about)
    for name in models or SHIPPED:
        for search in ({}, *OTHER_SEARCHES.get(name, ())):
            model = anasyn.load(name, device=device).with_search(**search)
            with FlopCounterMode(display=False) as counter:
                model(images)
            if (compiled or half) and model.pipeline.searches_latents:
                search = search | {"compiled": compiled, "half": half}
                model = model.with_search(**search)
            model.predict(test.images if compiled else images)  # compiling is not timed
            alone = median(seconds(lambda x=x, m=model: m.predict(x)) for x in images[:100, None])
            runs = [evaluate(model, test)]
            while len(runs) * len(test) / runs[0].images_per_second < MIN_SECONDS and len(runs) < 9:
                runs.append(evaluate(model, test))
            rate = median(run.images_per_second for run in runs)
            table.add(
                ", ".join(
                    [
                        f"`{name}`",
                        *(f"`{k}={v!r}`" for k, v in search.items() if v or k == "encoder"),
                    ]
                ),
                accuracy(runs[0], 2),
                runs[0].searches_per_image,
                *(rate, rate / plain_rate, 1000 * alone, plain_alone / alone),
                percent(rate * counter.get_total_flops() / len(images) / peak, digits=0),
                **about,
            )
        if model.pipeline.certified_norms:
            rate = len(test) / median(
                seconds(lambda m=model: m.certify(test.images)) for _ in range(3)
            )
            table.add(f"`{name}`, certifying in L2", None, None, rate, *[None] * 4, **about)


if __name__ == "__main__":
    cyclopts.run(main)
