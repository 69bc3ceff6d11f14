"""The parts round the step, each alone: the loader, evaluation, checkpoint saves and start-up.

    python -m benchmarks.parts [--photos FOLDER] [--large-set SHARDS]

`--large-set` is a set of ImageNet's shape, as benchmarks.prepare leaves it, for start-up and resume at that size.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import images
from benchmarks.timing import apart, seconds_each, spread
from pivotalign_scale.config.recipes import load_config
from pivotalign_scale.data.loader import ImageLoader
from pivotalign_scale.data.workers import Workers
from pivotalign_scale.devices import tune_allocator, tuned_for
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.evaluation.scores import EvaluationSet
from pivotalign_scale.runs.checkpoints import Checkpoints
from pivotalign_scale.training.setup import Setup, Trainer

CPU = torch.device("cpu")


def _setup(recipe: str, *overrides: str) -> Setup:
    tune_allocator()
    return Setup(load_config(recipe, overrides), Ranks.join())


def loader(folder: Path, rounds: int = 5, calls: int = 10) -> dict[str, Any]:
    """Pool images a second that one worker process decodes and hands over, at 224 px. The views are not included."""
    settings = f"data.root={folder / 'shards'}", "data.labels=all", "data.memory_gb=0", "train.batch_size=16"
    setup = _setup("imagenet_10pct", *settings)
    config, views = setup.config, setup.method.views
    own = ImageLoader(config, setup.dataset, setup.sampler(), setup.choice.labels, views, Workers(1, CPU))
    with closing(own.host_batches(range(10**6))) as batches:
        times = seconds_each(lambda: next(batches), CPU, rounds, calls)
    count = config.train.batch_size * (1 + config.train.unlabelled_ratio)
    return {"decoded_images_per_s": spread([count / seconds for seconds in times[1:]])}


def evaluation_and_saving(recipe: str, root: str, images_scored: int) -> dict[str, Any]:
    # No step is taken, but a recipe's whole batch would be refused on a small machine.
    setup = _setup(recipe, f"data.root={root}", "data.labels=all", "train.compile=false", "train.micro_batch=8")
    trainer, ranks, pool = Trainer(setup), setup.ranks, setup.dataset.pool
    setup.evaluation = EvaluationSet.of(pool, np.arange(images_scored), pool.labels[:images_scored])
    with tuned_for(ranks.device, setup.config.train.precision):
        times = seconds_each(trainer.evaluate, ranks.device, 3)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoints, steps = Checkpoints(Path(scratch), ranks), iter(range(100))
        saves = seconds_each(lambda: checkpoints.save(next(steps), trainer.step.state(), 2), ranks.device, 3)
    return {
        "evaluation_images_per_s": spread([images_scored / seconds for seconds in times[1:]]),
        "save_s": spread(saves[1:]),
        "checkpoint_every": setup.config.train.checkpoint_every,
    }


def start_up(root: str, run_dir: str) -> dict[str, Any]:
    """From the end of the imports to the end of the first step. A second call resumes, far into the run."""
    started = time.perf_counter()
    imports_s = time.time() - psutil.Process().create_time()
    settings = ["model.backbone=small_cnn", "views.size=16", "data.memory_gb=0", "data.workers=1"]
    setup = _setup("imagenet_10pct", f"data.root={root}", *settings)
    trainer, checkpoints = Trainer(setup), Checkpoints(Path(run_dir), setup.ranks)
    if checkpoint := checkpoints.resume_point():
        trainer.step.load(checkpoint)
    first = checkpoint.step if checkpoint else 0
    with closing(trainer.loader.batches(range(first, first + 100))) as batches:
        trainer.step(first, next(batches))
        seconds = time.perf_counter() - started
        worker_mb = max(child.memory_full_info().uss for child in psutil.Process().children()) / 2**20
    if not checkpoint:
        checkpoints.save(setup.config.train.steps // 2, trainer.step.state(), 1)
    return {"images": len(setup.dataset.pool), "imports_s": imports_s, "seconds": seconds, "worker_own_mb": worker_mb}


def measure(photos: Path | None, work: Path, large_sets: list[Path]) -> Iterator[tuple[str, Any]]:
    small, large = work.resolve() / "32-10", work.resolve() / "97-1000"
    images.build(small, photos, 32, 10)
    images.build(large, photos, 224, 1000)
    yield "loader", loader(large)
    for recipe, folder, count in [
        ("cifar10_40", small, 1000),
        ("imagenet_10pct", large, 1000 if torch.cuda.is_available() else 64),
    ]:
        yield (
            recipe,
            apart("benchmarks.parts:evaluation_and_saving", recipe=recipe, root=folder / "shards", images_scored=count),
        )
    for root in large_sets:
        with tempfile.TemporaryDirectory() as scratch:
            for attempt in ("start", "resume"):
                yield f"{attempt} {root.name}", apart("benchmarks.parts:start_up", root=root.resolve(), run_dir=scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, help="full-size JPEGs (default: crops of scikit-learn's photographs)")
    parser.add_argument("--large-set", type=Path, nargs="+", default=[])
    parser.add_argument("--work", type=Path, default=Path("results"))
    arguments = parser.parse_args()
    work = arguments.work / ("photos" if arguments.photos else "stand-ins")
    print(json.dumps(dict(measure(arguments.photos, work, arguments.large_set)), indent=2))


if __name__ == "__main__":
    main()
