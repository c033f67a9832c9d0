"""Our quick L2 attack against AutoAttack's APGD-T, on the same model and images."""

import time

import cyclopts
import torch
from pyautoattack import AutoAttack

import anasyn
from benchmarks.common import print_machine, print_row


def main(model: str = "mnist-eabs", limit: int = 200, radius: float = 1.5) -> None:
    print_machine()
    test, classifier = (
        anasyn.load_data("mnist").test,
        anasyn.load(model).with_search(shortlist="all"),
    )
    print_row("attack", "robust accuracy (%)", "seconds", header=True)

    started = time.perf_counter()
    ours = anasyn.evaluate(classifier, test.images, test.labels, [f"l2:{radius}"], limit=limit)
    robust = ours.attacks[0].robust
    print_row(
        "quick, with its checks", f"{100 * robust.mean():.1f}", round(time.perf_counter() - started)
    )

    images, labels = torch.tensor(ours.images) / 255, torch.tensor(ours.labels).long()
    suite = AutoAttack(classifier, norm="L2", eps=radius, seed=0)
    suite.attacks_to_run = ["apgd-t"]
    started = time.perf_counter()
    examples, _ = suite.run_standard_evaluation(images, labels)
    theirs = (classifier(examples).argmax(1) == labels).numpy()
    print_row("APGD-T", f"{100 * theirs.mean():.1f}", round(time.perf_counter() - started))
    print(f"only APGD-T broke: {(robust & ~theirs).sum()}; only ours: {(theirs & ~robust).sum()}")


if __name__ == "__main__":
    cyclopts.run(main)
