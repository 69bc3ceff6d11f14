"""The tasks: five kinds of images that users bring, and cuts of CIFAR-10, Tiny ImageNet and Fashion-MNIST.

Each has two evaluation sets. `tune` holds training images that are kept out of the pool; `test` is the set's own.
"""

import random
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pivotalign_scale.data.prepare import prepare
from pivotalign_scale.data.shards import open_dataset

CIFAR = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
PAIRS = ["airplane+ship", "automobile+truck", "bird+frog", "cat+dog", "deer+horse"]
UNSEEN = ["frog", "horse", "ship", "truck"]
# Images a class in the pool, in `tune` and in `test`.
COUNTS = {"cifar10": (1000, 200, 500), "tiny": (200, 50, 50)}
# With their label counts. They are small, so `tune` takes a quarter of the pool, and `test` has it back.
DOMAINS = {"eurosat": 50, "coffee": 25, "gtsrb": 215, "elpv": 20, "neu": 30}


@dataclass(frozen=True)
class Task:
    source: str
    recipe: str
    labels: int
    overrides: tuple[str, ...] = ()
    seeds: int = 10
    share: Callable[[str], float] = lambda _: 1.0
    """How much of a class is kept."""
    relabel: Callable[[str], str | None] = lambda name: name
    """A class's new name, or None if it is only in the pool, without labels."""


TASKS = {
    **{name: Task(name, "frozen", labels) for name, labels in DOMAINS.items()},
    "cifar10": Task("cifar10", "frozen", 40),
    "long_tail": Task("cifar10", "frozen", 40, share=lambda name: 20 ** (-CIFAR.index(name) / 9)),
    "tiny_imagenet": Task("tiny", "frozen", 160),
    "unseen_classes": Task("cifar10", "frozen", 24, relabel=lambda name: None if name in UNSEEN else name),
    "merged_classes": Task(
        "cifar10",
        "frozen",
        40,
        ("model.pivots_per_class=2",),
        relabel=lambda name: next(pair for pair in PAIRS if name in pair.split("+")),
    ),
    "fashion": Task("fashion", "fashion_mnist_40", 40, seeds=3),
    "digits": Task("digits", "digits", 20, seeds=3),
}


class TaskData:
    """Prepares a task's shards on first use, under `out`. `sources` are the folders of the original sets."""

    def __init__(self, sources: dict[str, str], out: Path) -> None:
        self.sources, self.out = sources, out

    def overrides(self, name: str, split: str) -> list[str]:
        task = TASKS[name]
        if task.recipe != "frozen":
            root = self.out / f"{task.source}-{split}"
            if not (root / "manifest.json").exists():
                prepare(self.sources[task.source], self.out / f"{task.source}-test")
                if split == "tune":
                    _split_pool(self.out / f"{task.source}-test", root)
            return [f"data.root={root}"]
        root, whole = self.out / f"{name}-{split}", self.out / task.source
        if not root.exists():
            if not (whole / "manifest.json").exists():
                self._prepare(whole, Task(task.source, "frozen", 0), ("tune", "test"))
            draft = root.with_name(f"{root.name}-draft")
            if task.share(CIFAR[-1]) == 1:
                # As an update of the whole set, it keeps that set's fitted positions and stored features.
                shutil.copytree(whole, draft, dirs_exist_ok=True)
            self._prepare(draft, task, (split,))
            draft.rename(root)
        return [f"data.root={root}", f"data.cache_dir={self.out / 'cache'}", *task.overrides]

    def _prepare(self, root: Path, task: Task, scored: tuple[str, ...]) -> None:
        loose = self.out / f"{task.source}-files"
        shutil.rmtree(loose, ignore_errors=True)
        for original, split, files in self._images(task.source):
            label = task.relabel(original)
            in_pool = split == "pool" or (task.source in DOMAINS and split == "tune" and split not in scored)
            if in_pool or (label and split in scored):
                folder = loose / (f"{'train' if in_pool else 'test'}/{label}" if label else "unlabelled")
                folder.mkdir(parents=True, exist_ok=True)
                for file in files[: round(task.share(original) * len(files))]:
                    shutil.copy(file, folder / f"{original}_{split}_{file.name}")
        prepare(loose, root)
        shutil.rmtree(loose)

    def _images(self, source: str) -> Iterator[tuple[str, str, list[Path]]]:
        root = Path(self.sources[source])
        for folder in sorted((root / "train").iterdir()):
            train = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
            random.Random(0).shuffle(train)
            pool, tune, test = COUNTS.get(source, (len(train) - len(train) // 4, len(train) // 4, None))
            if source == "tiny":
                rows = map(str.split, (root / "val/val_annotations.txt").read_text().splitlines())
                held = [root / "val/images" / row[0] for row in rows if row[1] == folder.name]
            else:
                held = sorted((root / "test" / folder.name).glob("*"))
            yield folder.name, "pool", train[:pool]
            yield folder.name, "tune", train[pool : pool + tune]
            yield folder.name, "test", held[:test]


def _split_pool(whole: Path, root: Path) -> None:
    """A set whose evaluation images are a part of another's pool."""
    dataset, loose = open_dataset(str(whole)), root.with_name(f"{root.name}-files")
    held = min(5000, len(dataset.pool) // 5)
    for index, label in enumerate(dataset.pool.labels):
        folder = loose / ("test" if index < held else "train") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.png").write_bytes(dataset.pool.read(index))
    prepare(loose, root)
    shutil.rmtree(loose)
