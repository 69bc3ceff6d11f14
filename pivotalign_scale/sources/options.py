"""The settings of one `prepare` call."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import joblib

from pivotalign_scale.errors import UserError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Options:
    size: int
    shard_images: int
    workers: int | None
    max_corrupt: float
    keep_duplicates: bool
    image_field: str | None
    label_field: str | None
    eval_shards: str | None

    def __post_init__(self) -> None:
        for name in "size", "shard_images", "workers":
            if (value := getattr(self, name)) is not None and value < 1:
                raise UserError(f"--{name.replace('_', '-')} must be at least 1, not {value}.")
        if not 0 <= self.max_corrupt <= 1:
            raise UserError(f"--max-corrupt is a share between 0 and 1, not {self.max_corrupt}.")

    def in_parallel(self, function: Callable[..., Result], jobs: Sequence[tuple[Any, ...]]) -> Iterator[Result]:
        """`function(*job)` for each job, in order, with only a few results waiting in memory."""
        workers = max(1, min(self.workers or joblib.cpu_count(), len(jobs)))
        # joblib runs ahead of a slow consumer without limit, so it gets the jobs in rounds.
        per_round = 16 * workers
        for start in range(0, len(jobs), per_round):
            run = joblib.Parallel(workers, max_nbytes=None)
            yield from run(joblib.delayed(function)(*job) for job in jobs[start : start + per_round])
