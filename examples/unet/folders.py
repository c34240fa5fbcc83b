"""Finding the images in a folder, and the mask of each."""

from __future__ import annotations

import os
import re
from pathlib import Path

from .._common import note

Pair = tuple[Path, Path]

PICTURE_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".ppm", ".pgm"}
# In lower case, and the likelier first.
IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
MASK_FOLDERS = ("masks", "mask", "labels", "label", "segmentationclass", "annotations", "trimaps", "gt")
TRAINING_FOLDERS, VALIDATION_FOLDERS = ("train", "training"), ("val", "valid", "validation")

_MASK_WORD = r"mask|label|seg|segmentation|gt"
_MASK_MARK = re.compile(rf"^({_MASK_WORD})(?![a-z])[-_. ]?|[-_. ]({_MASK_WORD})$")
_IMAGE_MARK = re.compile(r"^(image|img)(?![a-z])[-_. ]?|[-_. ](image|img)$")


def find_sets(folder: Path, masks: Path | None = None) -> tuple[list[Pair], list[Pair]]:
    """The pairs to train on, and those that the folder sets apart for validation."""
    if masks:
        return _pairs(folder, masks), []
    if training := _child(folder, TRAINING_FOLDERS):
        validation = _child(folder, VALIDATION_FOLDERS)
        return _pairs(*_halves(training)), _pairs(*_halves(validation)) if validation else []
    images, masks = _halves(folder)
    parts = [[_child(half, names) for half in (images, masks)] for names in (TRAINING_FOLDERS, VALIDATION_FOLDERS)]
    found = [_pairs(one, other) for one, other in parts if one and other]
    return (found[0], found[1]) if len(found) == 2 else (_pairs(images, masks), [])


def _child(folder: Path, names: tuple[str, ...]) -> Path | None:
    children = {child.name.lower(): child for child in folder.iterdir() if child.is_dir()}
    return next((children[name] for name in names if name in children), None)


def _halves(folder: Path) -> Pair:
    """Where the images are and where the masks are, which may be one place."""
    return _child(folder, IMAGE_FOLDERS) or folder, _child(folder, MASK_FOLDERS) or folder


def _pictures(folder: Path) -> list[Path]:
    folder.stat()  # Its error names a folder that is missing.
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if path.suffix.lower() in PICTURE_SUFFIXES)


def _pairs(image_folder: Path, mask_folder: Path) -> list[Pair]:
    masks = _pictures(mask_folder)
    if mask_folder in (image_folder, *image_folder.parents):
        masks = [path for path in masks if _MASK_MARK.search(path.stem.lower())]
    images = sorted(set(_pictures(image_folder)) - set(masks))
    # By the plain name first, as the marks may be all that tells two images apart.
    by_name: dict[tuple[Path, str], list[Path]] = {}
    for mask in masks:
        place, stem = mask.parent.relative_to(mask_folder), mask.stem.lower()
        for name in {stem, _MASK_MARK.sub("", stem)}:
            by_name.setdefault((place, name), []).append(mask)
    pairs, unmatched = [], []
    for image in images:
        place, stem = image.parent.relative_to(image_folder), image.stem.lower()
        names = [stem, image.name.lower(), _IMAGE_MARK.sub("", stem)]
        found = next((by_name[place, name] for name in names if (place, name) in by_name), [])
        if len(found) > 1:
            raise ValueError(f"{image}: both {found[0]} and {found[1]} could be its mask")
        pairs += [(image, mask) for mask in found]
        unmatched += [image] * (not found)
    if not pairs:
        raise ValueError(
            f"{image_folder}: found {len(images)} images and {len(masks)} masks, and no pair such as images/a.jpg and "
            "masks/a.png, or a.jpg and a_mask.png; --masks names the masks' folder"
        )
    if unmatched:
        note(f"left out {len(unmatched)} of {len(images)} images, which have no mask, such as {unmatched[0]}")
    return pairs
