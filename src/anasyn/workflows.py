"""`anasyn.check` and `anasyn.compare`, which train several models and report on them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from anasyn.api.checking import Check, check_data
from anasyn.api.comparison import Comparing, summarise
from anasyn.api.devices import Device
from anasyn.configs import CONFIGS, Config
from anasyn.data.datasets import Dataset, labelled, load_data
from anasyn.data.images import Images
from anasyn.data.labels import Labels
from anasyn.data.torch_datasets import TorchDataset
from anasyn.files import OutputFolder, PathLike
from anasyn.guard import guarding
from anasyn.progress import notify
from anasyn.report.comparisons import Comparison
from anasyn.report.folders import CHECK_NAMES, comparison_names, write_check, write_comparison
from anasyn.robustness.adapter import Predictor
from anasyn.robustness.audit import Blocks
from anasyn.robustness.threats import Threat

UNTITLED = "your images"


def check(
    images: Images | TorchDataset,
    labels: Labels | None = None,
    *,
    groups: Labels | None = None,
    seed: int = 0,
    device: Device = "cpu",
    out: PathLike | None = None,
    progress: bool = True,
) -> Check:
    """Find copies, and the images whose labels are probably wrong, by cross-validation.

    Args:
        images: As for `fit`, like the labels, the groups, the seed and the device.
        out: A folder for a page that shows each suspect, and for the lists as JSON and CSV.
        progress: Show notices and progress bars on stderr.
    """
    data = labelled(images, labels, groups=groups)
    folder = None if out is None else OutputFolder(out, *CHECK_NAMES)
    result = check_data(data, len(data), seed, device, progress)
    if folder:
        write_check(result, folder, UNTITLED, [f"{len(data):,} {data.shape} images."])
    return result


def compare(
    data: Dataset | PathLike,
    methods: Sequence[str | Config] = tuple(CONFIGS),
    modules: Mapping[str, Predictor] | None = None,
    attacks: Sequence[str | Threat] = (),
    *,
    rivals: bool = True,
    limit: int = 100,
    seeds: int = 1,
    seed: int = 0,
    updates: int | None = None,
    device: Device = "cpu",
    out: PathLike | None = None,
    progress: bool = True,
) -> Comparison:
    """Train our methods, and what one would use instead, and measure all on the same images.

    Args:
        data: What `load_data` returns, or what it takes.
        methods: Names or configurations.
        modules: Trained models of your own, by name. Their logits follow the sorted classes.
        attacks: As for `evaluate`. The default is an L2 radius taken from the data.
        rivals: Add nearest neighbour, and a small CNN trained plainly and against the first attack.
            Each CNN trains for as long as the slowest of the methods.
        limit: The number of test images to attack. Accuracy is measured on all.
        seeds: Train each this many times, from `seed` on.
        updates: Train every method for this many updates, for a quick look.
        device: Where to train.
        out: A folder for the report, the table and our models. A stopped run continues from it.
        progress: Show notices and progress bars on stderr.
    """
    if not isinstance(data, Dataset):
        with guarding(None if out is None else Path(out)):
            data = load_data(data)
    comparing = Comparing(
        data,
        [methods] if isinstance(methods, str | Config) else methods,
        modules or {},
        attacks,
        rivals=rivals,
        seeds=range(seed, seed + seeds),
        limit=limit,
        updates=updates,
        device=device,
        progress=progress,
    )
    return finish_comparison(comparing, out, UNTITLED, ())


def finish_comparison(
    comparing: Comparing, out: PathLike | None, title: str, notes: Sequence[str]
) -> Comparison:
    """The `notes` are printed once nothing is left to refuse."""
    names = *comparison_names(comparing.plan.threats), *comparing.runs
    folder = None if out is None else OutputFolder(out, *names)
    notify(*notes)
    trials = comparing.run(folder, blocks := Blocks(folder.path if folder else None))
    result = Comparison([summarise(name, some) for name, some in trials.items()], trials)
    if folder:
        write_comparison(result, folder, comparing.data.test.files, title)
    blocks.remove()
    return result
