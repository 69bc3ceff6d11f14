"""The order of a set's classes."""

from pivotalign_scale.errors import UserError
from pivotalign_scale.shards.matching import respell, sorted_classes
from pivotalign_scale.sources.contents import Contents


def merge_classes(found: list[str], earlier: list[str], earlier_in_use: bool) -> list[str]:
    """Classes keep their numbers when new ones join them."""
    if earlier_in_use or set(earlier) <= set(found):
        return list(dict.fromkeys(earlier + found))
    return found


def settle_classes(contents: Contents, earlier: list[str], earlier_in_use: bool) -> list[str]:
    """Decide the class order, and respell the labels in `contents` to match."""
    found = contents.classes or sorted_classes(item.label for item in contents.pool if item.label is not None)
    if earlier_in_use:
        found = list(respell(found, earlier).values())
    classes = merge_classes(found, earlier, earlier_in_use)
    for items in contents.pool, contents.evaluation:
        spelling = respell((item.label for item in items if item.label is not None), classes)
        classes = classes or sorted_classes(spelling.values())  # with an unlabelled pool, evaluation names them
        known = set(classes)
        for i, item in enumerate(items):
            if item.label is None or item.label in known:
                continue
            if spelling[item.label] not in known:
                raise UserError(
                    f"{item.name} is of class {item.label!r}, which has no training image. "
                    "Correct the class name, add training images, or remove the class from the evaluation set."
                )
            items[i] = item._replace(label=spelling[item.label])
    return classes
