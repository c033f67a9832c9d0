"""Pictures in folders, with a folder for each class."""

from pathlib import Path

from PIL import Image

from anasyn.data.pictures import FORMATS
from anasyn.data.sources import Listing, tidy
from anasyn.errors import AnasynError

LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
NOTES = {".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".aae", ".yaml", ".html"}
"""Any other file must be an image, so that none is skipped for its ending."""


def visible(folder: Path) -> list[Path]:
    """In order, without what file browsers leave behind."""
    try:
        entries = sorted(folder.iterdir(), key=lambda path: tidy(path.name))
    except OSError as error:
        raise AnasynError(f"Cannot list {folder}: {error.strerror}.") from error
    return [p for p in entries if not p.name.startswith(".") and p.name.lower() not in LITTER]


def is_picture(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in FORMATS


def pictures_in(folder: Path) -> list[Path]:
    """At any depth."""
    found = []
    for path in visible(folder):
        if path.is_dir():
            found += pictures_in(path)
        elif path.suffix.lower() not in NOTES:
            found.append(path)
    return found


def read_class_folders(folder: Path, *, may_be_empty: bool = False) -> Listing:
    """With `may_be_empty`, as in a test split, a class need not have any images."""
    images, labels = [], []
    for entry in visible(folder):
        if entry.is_dir():
            found = pictures_in(entry)
            if not (found or may_be_empty):
                raise AnasynError(f"{entry} has no images. Add some, or remove the folder.")
            images += found
            labels += [tidy(entry.name)] * len(found)
        elif is_picture(entry):
            raise AnasynError(f"{entry} has no class. Move it into a folder named after its class.")
    if not images:
        raise AnasynError(f"{folder} has no images. Give each class a folder of its own in it.")
    return Listing(images, labels)
