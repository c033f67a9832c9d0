"""The commands that use a trained model."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import anasyn
from anasyn.cli.common import (
    Data,
    Device,
    Invert,
    Json,
    Model,
    NoSeed,
    SearchFlags,
    Several,
    check_output,
    load_model,
    print_json,
)
from anasyn.errors import AnasynError

if TYPE_CHECKING:
    from anasyn.data.splits import Split


def predict(
    model: Model,
    /,
    *images: Path,
    json: Json = False,
    out: Path | None = None,
    invert: Invert = False,
    seed: NoSeed = 0,
    device: Device = "auto",
    search: SearchFlags | None = None,
) -> None:
    """Classify image files.

    Args:
        images: Image files of any size, or folders of them.
        out: Write the predictions to this CSV file.
    """
    from anasyn.api.prediction import list_pictures, predict_files
    from anasyn.files import write_atomically
    from anasyn.progress import notify
    from anasyn.report.text import print_predictions, to_csv

    files = list_pictures(images)
    if out:
        check_output(out, model, *files)
    classifier = load_model(model, device, search)
    records = predict_files(classifier, files, invert=invert)
    if out:
        write_atomically(out, to_csv(records))
    if json:
        print_json(records)
    elif not out:
        print_predictions(records)
    if classifier.CERTIFIED_NORMS:
        notify(
            "No change of L2 size below the radius can alter the label. The radius is in the "
            f"model's pixels ({classifier.shape}, 0 to 1), and not in the file's."
        )
    _mention_inversion(sum(record["looks_inverted"] for record in records), invert)


def explain(
    model: Model,
    /,
    *images: Path,
    out: Path,
    leading: int = 3,
    invert: Invert = False,
    seed: NoSeed = 0,
    device: Device = "auto",
    search: SearchFlags | None = None,
) -> None:
    """Draw why images got their labels.

    Args:
        images: Up to 24 image files, or folders of them.
        out: The picture to write: png, jpg, pdf or svg.
        leading: The number of classes whose reconstructions are shown.
    """
    from anasyn.api.prediction import list_pictures, looks_inverted
    from anasyn.data.images import read_all, to_unit
    from anasyn.progress import notify, printable
    from anasyn.report.explanations import check_count, verdict
    from anasyn.report.figures import check_format

    files = list_pictures(images)
    check_count(len(files))
    check_format(out)
    check_output(out, model, *files)
    classifier = load_model(model, device, search)
    pixels = to_unit(read_all(files, classifier.shape))
    pixels = 1 - pixels if invert else pixels
    explanations = classifier.explain(pixels, leading)
    anasyn.plot_explanations(explanations, out, [file.name for file in files])
    for file, explanation in zip(files, explanations, strict=True):
        print(printable(f"{file}: {verdict(explanation)}"))
    _mention_inversion(
        looks_inverted(classifier, pixels, classifier.classify(pixels)).sum(), invert
    )
    notify(f"Wrote {out}.")


def evaluate(
    model: Model,
    data: Data,
    /,
    *,
    attack: Several = None,
    preset: Literal["quick", "thorough"] = "quick",
    limit: int | None = None,
    json: Json = False,
    out: Path | None = None,
    invert: Invert = False,
    seed: int = 0,
    device: Device = "auto",
    search: SearchFlags | None = None,
) -> None:
    """Measure accuracy, speed and robustness on the test split, or else on the unseen images.

    Args:
        attack: A norm and a radius: l2:1.5, linf:8/255, l1:10, l0:12. May be repeated.
        preset: thorough adds AutoAttack and foolbox, and needs the extra `attacks`.
        limit: Use a random sample of this many test images.
        out: A folder for outcomes, examples and pictures. With it, a stopped run continues.
        seed: Seeds the sample and the attacks.
    """
    from anasyn.api.prediction import looks_inverted
    from anasyn.data.images import to_unit
    from anasyn.report.text import print_evaluation

    threats = [anasyn.Threat.parse(text) for text in attack or ()]
    classifier = load_model(model, device, search)
    test = _test_images(classifier, data)
    images = 1 - to_unit(test.images) if invert else test.images
    evaluation = anasyn.evaluate(
        classifier, images, test.labels, threats, preset=preset, limit=limit, seed=seed, out=out
    )
    if out:
        anasyn.plot_evaluation(evaluation, out)
    if json:
        print_json(evaluation.summary())
    else:
        print_evaluation(evaluation.summary())
    if evaluation.summary()["rejected"] > 0.5:
        some = to_unit(images[:100])
        _mention_inversion(
            looks_inverted(classifier, some, classifier.classify(some)).sum(), invert
        )


def export(model: Model, /, *, out: Path) -> None:
    """Write an atlas as an ONNX file, to run without torch.

    Args:
        out: The file to write, such as model.onnx.
    """
    from anasyn.progress import notify

    check_output(out, model)
    anasyn.export(anasyn.load(model), out)
    notify(f"Wrote {out}.")


def _test_images(model: "anasyn.Classifier", source: str) -> "Split":
    from anasyn.data.datasets import TEST_SHARE, load_test_images
    from anasyn.progress import notify

    images, is_test_split = load_test_images(source, model.shape)
    if is_test_split:
        return images
    if model.seen is None:
        chosen, which = images.hold_out(TEST_SHARE, seed=0)[1], "that train holds out"
    else:
        chosen, which = images.unseen(model.seen), "that the model was not trained on"
    if len(chosen) == 0:
        raise AnasynError(f"{source} has no images {which}. Name other images.")
    notify(
        f"{source} has no test split. Scoring the {len(chosen):,} of its "
        f"{len(images):,} images {which}."
    )
    return images[chosen]


def _mention_inversion(count: int, inverted: bool) -> None:
    from anasyn.progress import notify

    if count:
        notify(
            f"{count:,} of the rejected images would fit far better with light and dark swapped. "
            f"Try {'without ' * inverted}--invert."
        )
