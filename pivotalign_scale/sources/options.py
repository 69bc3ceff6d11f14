"""The settings of one `prepare` call."""

import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from joblib.externals import loky

from pivotalign_scale.errors import UserError

Result = TypeVar("Result")
JOBS_AHEAD_A_WORKER = 3
IDLE_LIMIT_S = 120  # so that workers do not outlive a parent that was killed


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
        workers = min(self.workers or loky.cpu_count(), len(jobs))
        if workers <= 1:
            yield from (function(*job) for job in jobs)
            return
        # Unlike multiprocessing's, loky's workers neither fork a threaded process nor run the caller's script again.
        with loky.ProcessPoolExecutor(workers, timeout=IDLE_LIMIT_S, initializer=_leave_interrupts_to_parent) as pool:
            waiting: deque[loky.Future] = deque()
            try:
                for job in jobs:
                    waiting.append(pool.submit(function, *job))
                    if len(waiting) > JOBS_AHEAD_A_WORKER * workers:
                        yield waiting.popleft().result()
                yield from (future.result() for future in waiting)
            except loky.BrokenProcessPool as error:
                raise UserError("A worker was killed, probably for lack of memory. Use fewer --workers.") from error


def _leave_interrupts_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
