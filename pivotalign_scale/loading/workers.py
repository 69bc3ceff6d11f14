"""Run the host's part of each batch ahead of the device, in worker processes."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from pivotalign_scale.errors import UserError
from pivotalign_scale.loading.forking import CheckedFork

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass
class _Jobs(Dataset, Generic[Job, Result]):
    work: Callable[[Job], Result]

    def __getitem__(self, job: Any) -> Result | UserError:
        try:
            return self.work(job)
        except UserError as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.


def in_workers(
    work: Callable[[Job], Result], jobs: Sequence[Job] | Iterator[Job], workers: int, device: torch.device
) -> Iterator[Result]:
    """`map`, in order, with the results pinned if they are bound for a GPU."""
    loader: DataLoader[Any] = DataLoader(
        _Jobs(work),
        batch_size=None,
        sampler=jobs,
        collate_fn=_unchanged,
        num_workers=workers,
        # A step of large images takes hundreds of megabytes of shared memory, so many workers hold one each.
        prefetch_factor=1 if workers > 4 else None,
        pin_memory=device.type == "cuda",
        worker_init_fn=_leave_signals_to_the_rank,
        multiprocessing_context=CheckedFork() if workers and sys.platform == "linux" else None,
        generator=torch.Generator(),
    )
    results = iter(loader)
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result
    finally:
        # A traceback can keep the loader alive until Python exits, which then waits for workers that ignore SIGTERM.
        if workers:
            results._shutdown_workers()  # type: ignore[attr-defined]


def _unchanged(result: Result) -> Result:
    return result


def _leave_signals_to_the_rank(_worker: int) -> None:
    """Ctrl-C and SLURM signal every process. The rank needs its workers until it has saved."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
