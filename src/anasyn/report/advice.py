"""Which model to pick, from what a comparison measured."""

from collections.abc import Sequence

from anasyn.report.text import Record

CLEARLY_FASTER = 1.5
"""One timing can be off by nearly this factor."""


def advise(summaries: Sequence[Record]) -> list[str]:
    """Sentences, the first of which names one row. Figures whose intervals overlap count as equal.

    Of the rows that none beats in accuracy, it takes one that proves its answers. Failing that, it
    takes one that none of them beats under attack: a generative one if it can, and the fastest.
    """
    close = [row for row in summaries if not any(_beats(other, row) for other in summaries)]
    sturdy = [row for row in close if not any(_stands_better(other, row) for other in close)]
    pick = max(
        close,
        key=lambda row: (row["proves"], row in sturdy, row["generative"], row["images_per_second"]),
    )
    sentences = [f"Pick {pick['method']}. {_accuracy(pick, summaries)} {_assets(pick)}"]
    if not pick["generative"]:
        ours = max((row for row in summaries if row["generative"]), key=lambda row: row["accuracy"])
        sentences.append(f"For those, take {ours['method']}, which has {ours['accuracy']:.1%}.")
    if len(summaries) > 1:
        sentences.append(_robustness(pick, summaries))
    fastest = max(summaries, key=lambda row: row["images_per_second"])
    if (ratio := fastest["images_per_second"] / pick["images_per_second"]) >= CLEARLY_FASTER:
        sentences.append(f"The fastest is {fastest['method']}, at {ratio:,.1f} times its speed.")
    return sentences


def _beats(one: Record, other: Record) -> bool:
    return bool(one["interval"][0] > other["interval"][1])


def _stands_better(one: Record, other: Record) -> bool:
    """Under the first attack. A figure whose checks were flagged beats none."""
    return not one["attacks"][0]["flagged"] and _beats(one["attacks"][0], other["attacks"][0])


def _accuracy(pick: Record, summaries: Sequence[Record]) -> str:
    others = [row for row in summaries if row is not pick]
    if not others:
        return f"It is the only one, and has {pick['accuracy']:.1%}."
    best = max(others, key=lambda row: row["accuracy"])
    figures = f"{pick['accuracy']:.1%} against {best['accuracy']:.1%} for {best['method']}"
    if all(_beats(pick, row) for row in others):
        return f"It is the most accurate: {figures}."
    return f"On {pick['images']:,} images, none is clearly more accurate: {figures}."


def _assets(pick: Record) -> str:
    if not pick["generative"]:
        return 'It gives no reason, and no "none of these".'
    proof = " It also proves radii, and exports to ONNX." * pick["proves"]
    return f'It explains its answers, and can say "none of these".{proof}'


def _robustness(pick: Record, summaries: Sequence[Record]) -> str:
    def robust(row: Record) -> float:
        return float(row["attacks"][0]["robust_accuracy"])

    images = f"{pick['attacks'][0]['images']:,} images"
    if better := [row for row in summaries if _stands_better(row, pick)]:
        best = max(better, key=robust)
        figures = f"{robust(best):.0%} against {robust(pick):.0%}"
        return f"Under attack, {best['method']} is clearly better: {figures}, of {images}."
    if all(_stands_better(pick, row) for row in summaries if row is not pick):
        return f"It also stood the attack best, with {robust(pick):.0%} of {images}."
    return f"It stood the attack on {robust(pick):.0%} of {images}, and none did clearly better."
