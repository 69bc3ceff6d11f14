"""Image files in folders, labelled by their folder, by labels.csv, or by ImageNet's validation annotations."""

import os
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pivotalign_scale.errors import UserError
from pivotalign_scale.shards.files import is_image, is_junk
from pivotalign_scale.shards.matching import label_key, match_rows, respell
from pivotalign_scale.shards.tables import read_label_table
from pivotalign_scale.sources.annotations import validation_labels
from pivotalign_scale.sources.contents import (
    EVALUATION,
    POOL,
    TEST_NAMES,
    TRAIN_NAMES,
    UNLABELLED_NAMES,
    VALIDATION_NAMES,
    Contents,
    Files,
    Item,
    find_file,
)

SPLIT_NAMES = TRAIN_NAMES | VALIDATION_NAMES | TEST_NAMES | UNLABELLED_NAMES


class Place(NamedTuple):
    group: str
    """POOL, or the path of another folder at the top of the layout, such as `val/`."""
    label: str | None


def read(files: Files, root: Path) -> Contents:
    names = [name for name in files if is_image(name)]
    folders = [name[: name.rfind("/") + 1] for name in names]
    places = _places(set(folders))
    labels = [places[folder].label for folder in folders]
    groups = [places[folder].group for folder in folders]
    if table := find_file(files, "labels.csv"):
        labels = _apply_table(Path(table.path), names, labels)
    else:
        _check_class_folders(root, places)
    if any(_kind(group) in VALIDATION_NAMES for group in set(groups)) and (annotated := validation_labels(files)):
        for i, group in enumerate(groups):
            if group != POOL:
                labels[i] = annotated.get(Path(names[i]).stem)

    items = defaultdict(list)
    for name, label, group in zip(names, labels, groups, strict=True):
        items[group].append(Item(name, label, files[name]))
    pool = items.pop(POOL, [])
    evaluation = items.pop(_evaluation_group(items), [])
    if stray := next((item for item in evaluation if item.label is None), None):
        raise UserError(f"{root / stray.name} is an evaluation image with no class. Label it, or remove it.")
    notes = [f"Not used: {len(unused):,} images in {group or 'the top folder'}" for group, unused in items.items()]
    if others := Counter(Path(name).suffix or name for name in files if not is_image(name)):
        notes.append("Not images: " + ", ".join(f"{count:,} {kind}" for kind, count in others.most_common(8)))
    return Contents("images with labels.csv" if table else "folders of images", pool, evaluation, notes=notes)


def _kind(group: str) -> str:
    return Path(group).name.lower()


def _places(folders: set[str]) -> dict[str, Place]:
    """What each folder that holds images is for."""
    parts = {folder: folder.split("/")[:-1] for folder in folders}
    depth = _layout_depth(list(parts.values()))
    has_train = any(path[depth].lower() in TRAIN_NAMES for path in parts.values() if len(path) > depth)

    def place(path: list[str]) -> Place:
        top, second, *_ = [*path[depth:], "", ""]
        group = "".join(f"{part}/" for part in path[: depth + 1])
        if top.lower() in VALIDATION_NAMES | TEST_NAMES:
            return Place(group, second or None)
        if any(part.lower() in UNLABELLED_NAMES for part in path):
            return Place(POOL, None)
        if top.lower() in TRAIN_NAMES and has_splits:
            return Place(POOL, second or None)
        return Place(group, None) if has_splits else Place(POOL, top or None)

    # `train` is also a vehicle: images that lie directly in it, beside other such folders, make it a class.
    flat = all(len(path) <= depth + 1 for path in parts.values() if path[depth:] and path[depth].lower() in TRAIN_NAMES)
    beside = any(len(path) > depth and path[depth].lower() not in SPLIT_NAMES for path in parts.values())
    has_splits = has_train and not (flat and beside)
    return {folder: place(path) for folder, path in parts.items()}


def _layout_depth(paths: list[list[str]]) -> int:
    """How many folders wrap the layout, as an unpacked archive's own folder or `ILSVRC/Data/CLS-LOC` does."""
    nested = [path for path in paths if path and not UNLABELLED_NAMES & {part.lower() for part in path}]
    trains = [i for path in nested for i, part in enumerate(path[:-1]) if part.lower() in TRAIN_NAMES]
    shared = os.path.commonprefix(nested)
    if trains and min(trains) <= len(shared):
        return min(trains)
    # A single class folder is no wrapper, unless it is all there is.
    only_one = all(len(path) == len(shared) for path in nested) and len(nested) < len(paths)
    return max(0, len(shared) - 1) if only_one else len(shared)


def _check_class_folders(root: Path, places: dict[str, Place]) -> None:
    """An empty class folder in train/ is a mistake that would otherwise go unseen."""
    classes = defaultdict(set)
    for folder, (group, label) in places.items():
        parent = folder.partition(f"/{label}/")[0]
        if group == POOL and label and _kind(parent) in TRAIN_NAMES:
            classes[parent].add(label)
    for parent, found in classes.items():
        for path in sorted((root / parent).iterdir()):
            if (
                path.is_dir()
                and path.name not in found
                and not is_junk(path.name)
                and _kind(path.name) not in SPLIT_NAMES
            ):
                raise UserError(
                    f"The class {path.name!r} has no labelled image: {path} holds none. Add some, or remove it."
                )


def _apply_table(file: Path, names: list[str], folder_labels: list[str | None]) -> list[str | None]:
    table = read_label_table(file)
    if not table.has_labels:
        raise UserError(f"{file} has no label column. Name its columns path and label.")
    rows = match_rows(table, names)
    key = cache(label_key)
    folder_names = sorted({label for label in folder_labels if label})
    # Folders such as `images/` or `2024/` are not classes. They are if the table uses their names too.
    in_table = {key(row.label) for row in rows.values()}
    folders_are_classes = any(key(name) in in_table for name in folder_names)
    labels = list(folder_labels) if folders_are_classes else [None] * len(names)
    spelling = respell((row.label for row in rows.values()), folder_names if folders_are_classes else [])
    for i, row in rows.items():
        if (folder := labels[i]) and key(folder) != key(row.label):
            raise table.error(row, f"{row.path} is labelled {row.label!r}, but lies in the class folder {folder!r}.")
        labels[i] = spelling[row.label]
    return labels


def _evaluation_group(items: dict[str, list[Item]]) -> str:
    """The validation folder, or else the test folder; one without any labels is of no use."""
    usable = (
        group
        for kinds in (VALIDATION_NAMES, TEST_NAMES)
        for group in items
        if _kind(group) in kinds and any(item.label for item in items[group])
    )
    return next(usable, EVALUATION)
