"""The files of a run folder, and who may write them."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import yaml
from pydantic import BaseModel
from torch import Tensor

from pivotalign_scale.config import Config
from pivotalign_scale.config.recipes import flatten, validate
from pivotalign_scale.errors import UserError
from pivotalign_scale.run_folder.files import check_visible, replacing, write_atomically, writing
from pivotalign_scale.run_folder.tensors import write_tensors

FORMAT = 2

# These change how or where a run is computed, not what it learns. The data and the labels are compared by content.
MAY_CHANGE_ON_RESUME = {
    "run_dir",
    *(f"data.{key}" for key in ("root", "labels", "workers", "memory_gb", "cache_dir", "cache_gb", "max_corrupt")),
    *(f"train.{key}" for key in ("backend", "compile", "micro_batch", "activation_checkpointing", "timeout_s")),
    *(f"train.{key}" for key in ("log_every", "eval_every", "checkpoint_every", "keep_checkpoints", "trackers")),
}


class RunRecord(BaseModel, frozen=True):
    """`run.json`: what the run is made from, besides its config."""

    format: int = FORMAT
    network: dict[str, Any]
    data_fingerprint: str
    labels_hash: str


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.weights = self.path / "model.safetensors"
        self._config = self.path / "config.yaml"
        self._record = self.path / "run.json"
        self._labels = self.path / "labels.safetensors"
        self._fitted = self.path / "fitted.safetensors"
        self._metrics = self.path / "metrics.jsonl"
        self._summary = self.path / "summary.json"

    def record(self) -> RunRecord:
        if not self._record.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no run.json. Give the run_dir of a training run.")
        content = json.loads(self._record.read_bytes())
        if content["format"] > FORMAT:
            raise UserError(f"{self.path} has run format {content['format']}. Upgrade pivotalign-scale to open it.")
        return RunRecord(**content)

    def config(self) -> Config:
        return validate(yaml.safe_load(self._config.read_bytes()))

    def labels(self) -> dict[str, np.ndarray]:
        """`ids` and `labels` of the labelled pool images, and `holdout_ids` and `holdout_labels`."""
        return safetensors.numpy.load_file(self._labels)

    def fitted_weights(self) -> dict[str, Tensor]:
        """What a frozen run fitted to its pool before training. Checkpoints hold only the layers that train."""
        return safetensors.torch.load_file(self._fitted) if self._fitted.exists() else {}

    def summary(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        return json.loads(self._summary.read_bytes()) if self._summary.exists() else None

    def metrics(self) -> list[dict[str, Any]]:
        # What follows the last newline is empty, or a line that is being written or was cut short.
        lines = self._metrics.read_bytes().split(b"\n")[:-1] if self._metrics.exists() else []
        return [json.loads(line) for line in lines]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A POSIX lock: the kernel drops it when the job dies, and forked workers do not inherit it."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        with lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError) as error:
                raise UserError(
                    f"Another job is training in {self.path}. Wait for it, or choose another run_dir. If you meant "
                    "one job with several ranks, they are not connected: start them with torchrun or accelerate launch."
                ) from error
            except OSError as error:
                raise UserError(
                    f"Could not lock {self.path}: {error}. Put run_dir on storage that has POSIX locks "
                    "(Lustre needs the flock mount option)."
                ) from error
            yield

    def check_same_run(self, config: Config, record: RunRecord) -> None:
        """Refuse to go on with other settings, unless the folder holds nothing that could be lost."""
        if not (self._summary.exists() or self.weights.exists() or any(self.checkpoints.glob("step-*"))):
            return
        saved = self.record()
        before, now = flatten(self.config().model_dump()), flatten(config.model_dump())
        changes = [
            f"{key} was {before.get(key)} and is now {now.get(key)}"
            for key in sorted((before.keys() | now.keys()) - MAY_CHANGE_ON_RESUME)
            if before.get(key) != now.get(key)
        ]
        if saved.data_fingerprint != record.data_fingerprint:
            changes.append("data.root holds other images")
        elif saved.labels_hash != record.labels_hash:
            changes.append("data.labels gives other labelled images")
        if changes:
            changed = "; ".join(changes)
            raise UserError(f"{self.path} holds a different run: {changed}. Undo that to resume, or set a new run_dir.")

    def check_visible(self, rank: int) -> None:
        """After `begin`."""
        check_visible(self._record, rank)

    def begin(
        self, config: Config, record: RunRecord, labels: dict[str, np.ndarray], fitted: dict[str, Tensor], step: int
    ) -> None:
        """Describe the run, and drop the metrics of the steps that will be taken again."""
        for draft in self.path.glob(".*.partial"):  # Left by a job that was killed.
            draft.unlink()
        write_atomically(self._config, yaml.safe_dump(config.model_dump(), sort_keys=False).encode())
        write_atomically(self._labels, safetensors.numpy.save(labels))
        if fitted:
            write_atomically(self._fitted, safetensors.torch.save(fitted))
        else:
            self._fitted.unlink(missing_ok=True)
        write_atomically(self._record, record.model_dump_json(indent=2).encode())
        write_atomically(self._metrics, b"".join(_line(row) for row in self.metrics() if row["step"] <= step))

    def add_metrics(self, row: dict[str, Any]) -> None:
        with writing(self._metrics), self._metrics.open("ab") as file:
            file.write(_line(row))

    def finish(self, weights: dict[str, Tensor], summary: dict[str, Any]) -> None:
        with replacing(self.weights) as draft:
            write_tensors(draft, weights)
        write_atomically(self._summary, json.dumps(summary, indent=2).encode())


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"
