"""Accuracy and speed of the shipped models on the MNIST test set, against the plain baseline."""

from statistics import median

import cyclopts
import torch
from torch.utils.flop_counter import FlopCounterMode

import anasyn
from anasyn.api.loading import SHIPPED
from benchmarks.common import percent, print_machine, print_row, seconds
from benchmarks.plain_abs import PlainABS

OTHER_SEARCHES = {"mnist-eabs": [{"shortlist": "all"}], "mnist-latent": [{"encoder": False}]}
LEAST_SECONDS = 3
"""A fast model is timed several times, and the median is taken."""


def main(*models: str, device: str = "cpu", compiled: bool = False, half: bool = False) -> None:
    print_machine(device)
    test = anasyn.load_data("mnist").test
    images = (test.images[:1000] / 255).to(device)

    square = torch.randn(2048, 2048, device=device)
    peak = 2 * 2048**3 / min(seconds(lambda: square @ square) for _ in range(6))
    print(f"matrix product: {peak / 1e9:.0f} GFLOP/s")

    plain, batch = PlainABS(device), images[: 100 if device == "cpu" else 1000]
    plain_alone = median(seconds(lambda: plain.predict(images[:1])) for _ in range(5))
    plain_rate = len(batch) / min(seconds(lambda: plain.predict(batch)) for _ in range(2))

    print_row("model", "accuracy (%)", "searches", "images/s", "ratio", "one image (ms)", "ratio",
              "share of the matrix-product rate", header=True)  # fmt: skip
    print_row("plain baseline", "", 10, f"{plain_rate:.1f}", 1, f"{1000 * plain_alone:.0f}", 1, "")
    for name in models or SHIPPED:
        model = anasyn.load(name, device=device)
        with FlopCounterMode(display=False) as counter:
            model(images)
        if (compiled or half) and not model.CERTIFIED_NORMS:
            model = model.with_search(compiled=compiled, half=half)
            model.predict(test.images)  # compiling is not timed
        alone = median(seconds(lambda x=x, m=model: m.predict(x)) for x in images[:100, None])
        runs = [anasyn.evaluate(model, test.images, test.labels)]
        while len(runs) * len(test) / runs[0].images_per_second < LEAST_SECONDS:
            runs.append(anasyn.evaluate(model, test.images, test.labels))
        result, rate = runs[0], median(run.images_per_second for run in runs)
        print_row(
            name,
            percent(result.accuracy, result.interval, 2),
            f"{result.searches_per_image:.3g}",
            f"{rate:,.0f}",
            f"{rate / plain_rate:,.0f}",
            f"{1000 * alone:.2g}",
            f"{plain_alone / alone:,.0f}",
            f"{rate * counter.get_total_flops() / len(images) / peak:.0%}",
        )
        for search in OTHER_SEARCHES.get(name, ()):
            other = anasyn.evaluate(model.with_search(**search), test.images, test.labels)
            print(
                f"{name}, {search}: {other.accuracy:.2%}, {other.images_per_second:,.0f} images/s"
            )
        if model.CERTIFIED_NORMS:
            cost = median(seconds(lambda m=model: m.certify(test.images)) for _ in range(3))
            print(f"{name}: certifying in L2 costs {cost * rate / len(test):.1f} times classifying")


if __name__ == "__main__":
    cyclopts.run(main)
