"""Which method to pick, from what a comparison measured."""

from collections.abc import Sequence

from anasyn.report.text import Record
from anasyn.robustness.accuracy import wilson_interval


def advise(summaries: Sequence[Record]) -> list[str]:
    """Sentences, the first of which names one method.

    Among the methods whose accuracy cannot be told from the best, that is the atlas if it is
    there, since only it proves its answers, and otherwise the one that stands attack best.
    """

    def robust(summary: Record) -> float:
        return float(summary["attacks"][0]["robust_accuracy"])

    best = max(summaries, key=lambda summary: summary["accuracy"])
    least = wilson_interval(best["accuracy"], best["images"])[0]
    close = [summary for summary in summaries if summary["accuracy"] >= least]
    pick = max(close, key=lambda s: (s["method"] == "atlas", robust(s), s["images_per_second"]))
    reason = f"It is the most accurate ({pick['accuracy']:.1%})"
    if pick["accuracy"] < best["accuracy"]:
        reason = (
            f"Its accuracy ({pick['accuracy']:.1%}) is within the 95% interval of the best "
            f"({best['method']}, {best['accuracy']:.1%})"
        )
    if pick["method"] == "atlas":
        reason += ", and it alone proves its answers and exports to ONNX"
    elif len(close) > 1:
        reason += ", and of the methods that accurate it stood the attack best"
    sentences = [f"Pick {pick['method']}. {reason}."]
    sturdiest = max(summaries, key=robust)
    if robust(sturdiest) > robust(pick):
        sentences.append(
            f"Under attack, {sturdiest['method']} kept most: {robust(sturdiest):.0%} against "
            f"{robust(pick):.0%}, of {pick['attacks'][0]['images']:,} images."
        )
    fastest = max(summaries, key=lambda summary: summary["images_per_second"])
    if fastest is not pick:
        ratio = fastest["images_per_second"] / pick["images_per_second"]
        sentences.append(f"The fastest is {fastest['method']}, at {ratio:,.1f} times its speed.")
    return sentences
