"""The commands that use a trained model."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import anasyn
from anasyn.cli.common import (
    Data,
    Device,
    Invert,
    Json,
    Labelling,
    Model,
    NoSeed,
    SearchFlags,
    Several,
    load_model,
    print_json,
    start_reading,
    stem_of,
    writing,
)
from anasyn.errors import AnasynError
from anasyn.guard import guarding

if TYPE_CHECKING:
    from torch import Tensor

    from anasyn.data.sources import Reading
    from anasyn.data.splits import Origin, Split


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
    from anasyn.progress import notify
    from anasyn.report.predictions import csv_writer, json_printer, table_printer

    with writing(out):
        files = list_pictures(images)
        classifier = load_model(model, device, search)
    with ExitStack() as stack:
        writers = [stack.enter_context(json_printer())] if json else []
        writers += [stack.enter_context(csv_writer(out))] if out else []
        # A bar takes over the standard output, and printed rows show the progress well enough.
        progress, inverted = bool(out) and not json, 0
        writers = writers or [table_printer(files, classifier.classes.tolist())]
        for records in predict_files(classifier, files, invert=invert, progress=progress):
            for write in writers:
                write(records)
            inverted += sum(record["looks_inverted"] for record in records)
    if classifier.pipeline.certified_norms:
        notify(
            "No change of L2 size below the radius can alter the label. The radius is in the "
            f"model's pixels ({classifier.shape}, 0 to 1), and not in the file's."
        )
    _mention_inversion(inverted, invert)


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
    from anasyn.api.prediction import list_pictures
    from anasyn.data.images import read_all, to_unit
    from anasyn.progress import notify, printable
    from anasyn.report.explanations import check_count, verdict
    from anasyn.report.figures import check_format

    check_format(out)
    with writing(out):
        files = list_pictures(images)
        check_count(len(files))
        classifier = load_model(model, device, search)
        pixels = to_unit(read_all(files, classifier.shape))
    pixels = 1 - pixels if invert else pixels
    explanations = classifier.explain(pixels, leading)
    anasyn.plot_explanations(explanations, out, [Path(file).name for file in files])
    for file, explanation in zip(files, explanations, strict=True):
        print(printable(f"{file}: {verdict(explanation)}"))
    if rows := [row for row, explanation in enumerate(explanations) if explanation.rejected]:
        _mention_inversion(_count_inverted(classifier, pixels[rows]), invert)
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
    labelling: Labelling | None = None,
    search: SearchFlags | None = None,
) -> None:
    """Measure accuracy, speed and robustness on the images that the model has not seen.

    Images of classes that the model lacks are scored apart, on how many of them it rejects.

    Args:
        attack: A norm and a radius: l2:1.5, linf:8/255, l1:10, l0:12. May be repeated.
        preset: thorough adds AutoAttack and foolbox, and needs the extra `attacks`.
        limit: Use a random sample of this many test images.
        out: A folder for a report, a CSV, examples and pictures. With it, a stopped run continues.
        seed: Seeds the sample and the attacks.
    """
    from anasyn.data.datasets import with_origin
    from anasyn.data.images import to_unit
    from anasyn.data.labels import known_labels
    from anasyn.files import OutputFolder
    from anasyn.progress import notify
    from anasyn.report.folders import EVALUATION_NAMES, PAGE
    from anasyn.report.plots import plot_names
    from anasyn.report.text import print_evaluation
    from anasyn.robustness.audit import audit_names

    threats = [anasyn.Threat.parse(text) for text in attack or ()]
    with guarding(out):
        classifier = load_model(model, device, search)
        test, origin = _test_images(classifier, data, reading := start_reading(labelling))
    if out:
        strangers = not known_labels(classifier.classes, test.labels).all()
        pictures = plot_names(threats, tree=bool(classifier.pipeline.nodes), unknown=strangers)
        OutputFolder(out, *audit_names(threats), *pictures, *EVALUATION_NAMES)
    images = with_origin(1 - to_unit(test.images) if invert else test.images, origin)
    evaluation = anasyn.evaluate(
        classifier,
        images,
        test.labels,
        threats,
        groups=test.groups,
        preset=preset,
        limit=limit,
        seed=seed,
        out=out,
    )
    notify(*dict.fromkeys(reading.notes))
    if out:
        anasyn.plot_evaluation(evaluation, out)
        title = f"{Path(model).stem} on {stem_of(data)}"
        anasyn.write_report(classifier, evaluation, out, files=test.files, title=title)
        notify(f"Wrote {out / PAGE}.")
    if json:
        print_json(evaluation.summary())
    else:
        print_evaluation(evaluation.summary())
    if evaluation.summary()["rejected"] > 0.5:
        _mention_inversion(_count_inverted(classifier, to_unit(images[:100])), invert)


def calibrate(
    model: Model,
    data: Data,
    /,
    *,
    out: Path,
    keep: float = 0.95,
    unknown: Path | None = None,
    seed: NoSeed = 0,
    device: Device = "auto",
    labelling: Labelling | None = None,
) -> None:
    """Set what a model rejects as "none of these", from new images. No weight changes.

    Args:
        out: The model file to write.
        keep: The share of ordinary images that is not to be rejected.
        unknown: A folder of pictures that should be rejected.
    """
    from anasyn.api.prediction import list_pictures
    from anasyn.data.images import read_all
    from anasyn.progress import notify
    from anasyn.report.summaries import describe_calibration

    with writing(out, is_model=True):
        before = load_model(model, device)
        test, origin = _test_images(before, data, reading := start_reading(labelling))
        strangers = read_all(list_pictures([unknown]), before.shape) if unknown else None
    after = before.calibrate(
        test.images, test.labels, keep, strangers, groups=test.groups, progress=True
    )
    after.save(out)
    if origin != "held out":
        reading.notes.append("It was calibrated on the test split, so test it on other images.")
    notify(*dict.fromkeys(reading.notes), *describe_calibration(before, after, test, strangers))
    notify(f"Saved {out}.")


def export(model: Model, /, *, out: Path) -> None:
    """Write an atlas as an ONNX file, to run without torch.

    Args:
        out: The file to write, such as model.onnx.
    """
    from anasyn.progress import notify

    with writing(out):
        anasyn.export(anasyn.load(model), out)
    notify(f"Wrote {out}.")


def _test_images(
    model: "anasyn.Classifier", source: str, reading: "Reading"
) -> tuple["Split", "Origin"]:
    """The test split, or else all images. With no fingerprints, it is the held-out quarter."""
    from anasyn.data.datasets import read_data, read_test_images
    from anasyn.data.seen import held_out_by_position

    images, origin = read_test_images(source, reading, model.shape)
    if origin != "held out" or model.seen is not None:
        return images, origin
    if model.held_out_by_position:
        test = images[held_out_by_position(images)]
    else:
        channels, height, width = model.shape
        test = read_data(source, replace(reading, notes=[]), (height, width), channels == 1).test
    if len(test) == 0:
        raise AnasynError(f"{source} has no images that train holds out. Name other images.")
    reading.notes.append(
        f"The model keeps no fingerprints, so only the {len(test):,} of {len(images):,} images "
        "that train holds out were scored."
    )
    return test, "test split"


def _count_inverted(model: "anasyn.Classifier", images: "Tensor") -> int:
    from anasyn.api.prediction import looks_inverted

    return int(looks_inverted(model, images, model.classify(images)).sum())


def _mention_inversion(count: int, inverted: bool) -> None:
    from anasyn.progress import notify

    if count:
        notify(
            f"{count:,} of the rejected images would fit far better with light and dark swapped. "
            f"Try {'without ' * inverted}--invert."
        )
