"""The commands. Each imports what it needs when it runs, so that `--help` answers at once."""

import json as json_module
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, CycloptsError, Parameter

import anasyn
from anasyn.cli.settings import configure, flags, given
from anasyn.configs import CONFIGS, DEFAULT_METHOD, SEARCH_SETTINGS, config_type
from anasyn.errors import AnasynError

if TYPE_CHECKING:
    from anasyn.data.datasets import Dataset

    TrainFlags = Any
    SearchFlags = Any
else:
    TrainFlags = flags("Settings (the defaults depend on the method and the data)")
    SearchFlags = flags("Search (the defaults are the model's own)", SEARCH_SETTINGS)

Switch = Annotated[bool, Parameter(negative=())]
Several = Annotated[list[str] | None, Parameter(negative=(), consume_multiple=True)]

app = App(
    name="anasyn",
    help="Robust generative image classifiers.",
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)


@app.command
def train(
    data: str,
    /,
    *,
    method: str | None = None,
    preset: Literal["paper"] | None = None,
    out: Path | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: TrainFlags | None = None,
) -> None:
    """Train a classifier. If it is stopped, the same command continues.

    Args:
        data: digits, mnist, a folder of idx files, or an npz file.
        method: atlas (the default: quick, with proved radii), abs or eabs.
        preset: Use the objective and the search as published.
        out: The model file, by default DATA-METHOD.safetensors. Its checkpoint lies beside it.
        seed: Seeds the weights, the batches and the validation split.
        device: cpu, cuda, cuda:1 and so on.
    """
    from anasyn.files import check_writable
    from anasyn.progress import notify

    config = configure(config_type(method or DEFAULT_METHOD), settings, paper=preset == "paper")
    path = out or Path(f"{Path(data).resolve().stem}-{config.name}.safetensors")
    check_writable(path)
    _keep_inputs(path, data)
    checkpoint = path.with_name(path.name + ".checkpoint")
    if out is None and path.exists() and not checkpoint.exists():
        raise AnasynError(f"{path} exists. Name it with --out to replace it, or name another file.")
    split = _load_data(data).train
    why = "" if method else " (the default method)"
    notify(f"Training {config.name}{why} on {len(split):,} {split.shape} images.")
    model = anasyn.fit(
        split.images, split.labels, config, seed=seed, device=device, checkpoint=checkpoint
    )
    model.save(path)
    checkpoint.unlink(missing_ok=True)
    notify(f"Saved {path}. To test it: {shlex.join(['anasyn', 'evaluate', str(path), data])}")


@app.command
def predict(
    model: str,
    /,
    *images: Path,
    json: Switch = False,
    out: Path | None = None,
    seed: int = 0,
    device: str = "auto",
    search: SearchFlags | None = None,
) -> None:
    """Classify image files.

    Args:
        model: A model file, or a shipped model such as mnist-eabs.
        images: Image files of the model's size.
        json: Print one JSON document.
        out: Write the predictions to this CSV file.
        seed: Prediction draws no random numbers, so every seed gives the same answer.
        device: cpu, cuda, cuda:1 and so on.
    """
    from anasyn.files import check_writable, write_atomically
    from anasyn.report.text import print_predictions, to_csv

    if not images:
        raise AnasynError("Name at least one image file after the model.")
    if out:
        check_writable(out)
        _keep_inputs(out, model, *images)
    classifier = _load_model(model, device, search)
    result = classifier.classify(images, progress=True)
    columns = {
        "file": [str(image) for image in images],
        "label": result.labels.tolist(),
        "confidence": result.confidence.tolist(),
        "rejected": result.rejected.tolist(),
        "energy": result.energies.min(axis=1).tolist(),
        "searches": result.searches.tolist(),
    }
    if classifier.CERTIFIED_NORMS:  # rounded down, so that what is shown is still proved
        columns["radius"] = (classifier.certify(images) * 1000 // 1 / 1000).tolist()
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if out:
        write_atomically(out, to_csv(records))
    if json:
        print(json_module.dumps(records, indent=2))
    elif not out:
        print_predictions(records)


@app.command
def evaluate(
    model: str,
    data: str,
    /,
    *,
    attack: Several = None,
    preset: Literal["quick", "thorough"] = "quick",
    limit: int | None = None,
    json: Switch = False,
    out: Path | None = None,
    seed: int = 0,
    device: str = "auto",
    search: SearchFlags | None = None,
) -> None:
    """Measure accuracy, speed and robustness on the test split.

    Args:
        model: A model file, or a shipped model such as mnist-eabs.
        data: digits, mnist, a folder of idx files, or an npz file.
        attack: A norm and a radius: l2:1.5, linf:8/255, l1:10, l0:12. May be repeated.
        preset: thorough adds AutoAttack and foolbox, and needs the extra `attacks`.
        limit: Use a random sample of this many test images.
        json: Print one JSON document.
        out: A folder for outcomes, examples and pictures. With it, a stopped run continues.
        seed: Seeds the sample and the attacks.
        device: cpu, cuda, cuda:1 and so on.
    """
    from anasyn.report.text import print_evaluation

    threats = [anasyn.Threat.parse(text) for text in attack or ()]
    classifier, test = _load_model(model, device, search), _load_data(data).test
    evaluation = anasyn.evaluate(
        classifier,
        test.images,
        test.labels,
        threats,
        preset=preset,
        limit=limit,
        seed=seed,
        out=out,
    )
    if out:
        anasyn.plot_evaluation(evaluation, out)
    if json:
        print(json_module.dumps(evaluation.summary(), indent=2))
    else:
        print_evaluation(evaluation.summary())


@app.command
def compare(
    data: str,
    /,
    *,
    methods: Several = None,
    attack: Several = None,
    limit: int = 100,
    seeds: int = 1,
    json: Switch = False,
    out: Path | None = None,
    seed: int = 0,
    device: str = "auto",
) -> None:
    """Train several methods on the same data, and print one table.

    Args:
        data: digits, mnist, a folder of idx files, or an npz file.
        methods: The default is all of them.
        attack: As for evaluate. The default is an L2 radius taken from the data.
        limit: The number of test images to attack. Accuracy is measured on all.
        seeds: Train each method this many times, and give means and standard deviations.
        json: Print one JSON document.
        out: A folder for the models, the table and the curves.
        seed: The first seed.
        device: cpu, cuda, cuda:1 and so on.
    """
    from anasyn.api.comparison import compare, summarise
    from anasyn.files import write_atomically
    from anasyn.report.text import print_comparison

    trials = compare(
        _load_data(data),
        [name for item in methods or CONFIGS for name in item.split(",")],
        attack or (),
        seeds=range(seed, seed + seeds),
        limit=limit,
        device=device,
        out=out,
    )
    summaries = [{"method": name} | summarise(runs) for name, runs in trials.items()]
    document = json_module.dumps(summaries, indent=2)
    if out:
        write_atomically(out / "comparison.json", document.encode())
        from anasyn.report.plots import plot_curves

        plot_curves({name: runs[0].attacked for name, runs in trials.items()}, out)
    if json:
        print(document)
    else:
        print_comparison(summaries)


def _load_data(source: str) -> "Dataset":
    from anasyn.progress import notify

    data = anasyn.load_data(source)
    if data.held_out:
        notify(f"{source} has no test split, so a fixed {len(data.test):,} images are held out.")
    return data


def _load_model(source: str, device: str, search: object | None) -> "anasyn.Classifier":
    model = anasyn.load(source, device=device)
    return model.with_search(**given(search)) if given(search) else model


def _keep_inputs(out: Path, *inputs: str | Path) -> None:
    if out.exists() and any(Path(path).exists() and out.samefile(path) for path in inputs):
        raise AnasynError(f"--out {out} would overwrite an input. Choose another path.")


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, print_error=False, exit_on_error=False)
    except (AnasynError, CycloptsError) as error:
        from anasyn.progress import notify

        notify(f"error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        print("Stopped. A command that saves its progress continues if run again.", file=sys.stderr)
        sys.exit(130)
