"""A frozen run's own memory, start-up and speed on millions of stored rows. It needs Linux, and 14 kB of disk a row.

    python -m benchmarks.store [key=value ...] [--images 1000000] [--classes 10] [--steps N] [--work FOLDER]

The store is filled with random rows as wide as the recipe's, under the set's real keys, so no image is read. Then
`pivotalign train` runs in a new process. Its own memory is the anonymous part of what is resident, sampled every 10 ms.
The rest is pages of mapped files, which the ranks of a node share and the kernel takes back at need.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from torch import Tensor, nn

from benchmarks import storage
from benchmarks.timing import ROOT, apart
from pivotalign_scale.config.recipes import load_config
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.frozen.store import FeatureStore
from pivotalign_scale.runs import RunFolder
from pivotalign_scale.training.setup import Setup, Trainer

WIDTH = 9 * 384
LABELS_PER_CLASS = 4
SAMPLE_EVERY_S = 0.01


class StandIn(nn.Module):
    """As wide as the recipe's layers of DINOv2-S, and with about as many weights."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(6400, WIDTH))

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.flatten(1)[:, :WIDTH]


def fill(settings: list[str]) -> None:
    setup, as_usual = Setup(load_config("frozen", settings), Ranks()), FeatureStore.fill
    views = 2 * setup.config.model.frozen_views - 1

    def with_random_rows(store: FeatureStore, keys: Any, _extract: Any, _batch_size: int, *rest: Any) -> Any:
        shape, dtype = ([], torch.float32) if store.folder.name == "centres" else ([views], torch.bfloat16)

        def extract(batches: Any) -> Any:
            return ((ids, torch.rand(len(ids), *shape, WIDTH).to(dtype)) for ids in batches)

        return as_usual(store, keys, extract, 1024, *rest)

    with (
        mock.patch.object(FeatureStore, "fill", with_random_rows),
        mock.patch("pivotalign_scale.frozen.FeatureLoader.fit", return_value={}),
    ):
        Trainer(setup)


def watch_training(settings: list[str], run: RunFolder) -> dict[str, float]:
    command = [sys.executable, "-m", "pivotalign_scale", "train", "--config", "frozen", f"run_dir={run.path}"]
    started, start_up_s, own = time.perf_counter(), None, {"start_up": 0, "training": 0}
    with psutil.Popen([*command, *settings], cwd=ROOT, stdout=sys.stderr) as process:
        while process.poll() is None:
            if start_up_s is None and run.exists():  # The run is described just before its first step.
                start_up_s = time.perf_counter() - started
            memory, phase = process.memory_info(), "training" if start_up_s else "start_up"
            own[phase] = max(own[phase], memory.rss - memory.shared)
            time.sleep(SAMPLE_EVERY_S)
    if process.returncode or not (summary := run.summary()):
        raise subprocess.CalledProcessError(process.returncode, command)
    return {
        **{f"own_gb_in_{phase}": peak / 1e9 for phase, peak in own.items()},
        "start_up_s": start_up_s,
        "job_s": summary["job_seconds"],
        "steps_per_s": summary["steps"] / summary["train_seconds"],
    }


def measure(
    images: int, classes: int, steps: int | str, overrides: list[str], work: Path | None = None
) -> dict[str, Any]:
    shards = math.ceil(images / storage.SHARD_IMAGES)
    with tempfile.TemporaryDirectory(dir=work) as name:
        folder = Path(name).resolve()
        settings = [
            f"data.root={storage.build(folder / 'set', shards=shards, classes=classes)}",
            f"data.cache_dir={folder / 'cache'}",
            f"data.labels={LABELS_PER_CLASS * classes}",
            "model={backbone: 'benchmarks.store:StandIn', pretrained: false}",
            f"train={{steps: {steps}, log_every: 1000, trackers: []}}",
            *overrides,
        ]
        apart("benchmarks.store:fill", settings=settings)
        figures = watch_training(settings, run := RunFolder(folder / "run"))
        rows, train = shards * storage.SHARD_IMAGES, run.config().train
        return {
            "rows": rows,
            "classes": classes,
            "store_gb": sum(path.stat().st_size for path in folder.glob("cache/**/*.safetensors")) / 1e9,
            "passes": train.steps * train.batch_size * train.unlabelled_ratio / rows,
            **figures,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--images", type=int, default=1_000_000, help="rounded up to whole shards")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--steps", default="auto")
    parser.add_argument("--work", type=Path, help="an existing folder on a real disk (default: the temporary one)")
    print(json.dumps(measure(**vars(parser.parse_args())), indent=2))


if __name__ == "__main__":
    main()
