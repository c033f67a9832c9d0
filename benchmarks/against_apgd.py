"""Our quick L2 attack against AutoAttack's APGD-T, on the same model and images."""

import time

import cyclopts
import torch
from pyautoattack import AutoAttack

import anasyn
from benchmarks.common import AS_SHIPPED, evaluate, load_data
from benchmarks.tables import Table, percent


def main(model: str = "mnist-eabs", limit: int = 1000, radius: float = 1.5) -> None:
    classifier = anasyn.load(model).with_search(shortlist="all")
    table = Table("against-apgd", "attack", "robust accuracy", "broken by it alone", "seconds")
    started = time.perf_counter()
    ours = evaluate(classifier, load_data("mnist").test, f"l2:{radius}", limit=limit)
    robust, taken = ours.attacks[0].robust, time.perf_counter() - started

    images, labels = torch.tensor(ours.images) / 255, torch.tensor(ours.labels).long()
    suite = AutoAttack(classifier, norm="L2", eps=radius, seed=0)
    suite.attacks_to_run = ["apgd-t"]
    started = time.perf_counter()
    examples, _ = suite.run_standard_evaluation(images, labels)
    theirs = (classifier(examples).argmax(1) == labels).numpy()
    for name, left, other, seconds in (
        ("quick, with its checks", robust, theirs, taken),
        ("APGD-T", theirs, robust, time.perf_counter() - started),
    ):
        cells = percent(left.mean()), int((other & ~left).sum()), seconds
        table.add(name, *cells, sample=f"{limit:,} test images", budget=AS_SHIPPED)


if __name__ == "__main__":
    cyclopts.run(main)
