"""A fork that is safe beside the threads of a process group.

Just after a collective, such a thread briefly takes a lock of the interpreter. A child forked at that moment inherits
the held lock, and never wakes. So each child must report that it is awake, or it is replaced.
"""

from multiprocessing import get_context
from multiprocessing.context import ForkContext, ForkProcess
from multiprocessing.synchronize import Semaphore
from typing import Any

from pivotalign_scale.errors import UserError

SECONDS_TO_WAKE = (2, 10, 60)


class CheckedProcess(ForkProcess):
    awake: Semaphore

    @staticmethod
    def _Popen(process: Any) -> Any:
        for seconds in SECONDS_TO_WAKE:
            process.awake = get_context("fork").Semaphore(0)
            child = ForkProcess._Popen(process)
            if process.awake.acquire(timeout=seconds):
                return child
            child.kill()
            child.wait()
        raise UserError("A data worker did not start. Check the node's free memory, or set data.workers=0.")

    def run(self) -> None:
        self.awake.release()
        super().run()


class CheckedFork(ForkContext):
    Process = CheckedProcess
