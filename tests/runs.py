"""Small training runs for the tests, in this process or on real ranks.

As a program it is what each rank runs: `python -m tests.runs JOBS.json` trains the listed runs one after another, so
that they share one start-up.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from pivotalign_scale.config import load_config
from pivotalign_scale.distributed import Ranks
from pivotalign_scale.engine import loop
from pivotalign_scale.engine.job import Session
from pivotalign_scale.engine.stopping import Stopped
from pivotalign_scale.run_folder import Checkpoints

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
ENVIRONMENT = {
    **os.environ,
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": str(ROOT),
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
}

# The low threshold makes samples confident at once, and the bank of three steps wraps round.
TINY = [
    "train.steps=10",
    "train.batch_size=8",
    "train.unlabelled_ratio=2",
    "train.precision=fp32",
    "train.log_every=2",
    "train.trackers=[]",
    "method.threshold=0.12",
    "method.bank_size=72",
    "model.embedding=15",
]
NO_BATCHNORM = ["model.options.batch_norm=false"]
BATCHNORM_AND_DROP_PATH = ["model.backbone=wrn_28_2", "model.drop_path=0.2", "views.size=8"]


def tiny(data, run_dir, *overrides):
    return [f"data.root={data}", f"run_dir={run_dir}", *TINY, *overrides]


def train(overrides, stop_after=None, recipe="digits", ranks=None):
    """The summary, or None if it stopped as asked."""
    with suppress(Stopped):
        return loop.train(load_config(recipe, overrides), stop_after=stop_after, ranks=ranks)


def weights(run_dir):
    return load_file(Path(run_dir) / "model.safetensors")


def state(run_dir):
    """All of the newest checkpoint: weights, EMA, optimizer, bank and statistics."""
    checkpoint = Checkpoints(Path(run_dir) / "checkpoints", Ranks()).newest()
    return {name: checkpoint.read(name) for name in checkpoint.runs}


def assert_same_run(actual, expected, tolerance=0.0):
    torch.testing.assert_close(weights(actual), weights(expected), atol=tolerance, rtol=0)
    ours, theirs = state(actual), state(expected)
    if tolerance:
        # A potential is a similarity over epsilon, so its rounding errors are 20 times as large.
        for held in (ours, theirs):
            held.update({name: held[name] / 20 for name in held if name == "method/potentials"})
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(count=2):
    return [BIN / "torchrun", f"--nproc_per_node={count}", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]


@contextmanager
def started(command, **environment):
    """A process that is killed on the way out, with all that it started."""
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env=ENVIRONMENT | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
        process.wait()
        process.stdout.close()


def run(command, timeout=300, expect_success=True, **environment):
    with started(command, **environment) as process:
        output = process.communicate(timeout=timeout)[0]
    assert (process.returncode == 0) == expect_success, output[-6000:]
    return output


def train_on_two_ranks(folder, jobs, timeout=600):
    """Each job is the keyword arguments of `train`."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    return run([*torchrun(), "-m", "tests.runs", folder / "jobs.json"], timeout)


def evidence(run_dir, rank):
    return json.loads((Path(run_dir) / f"evidence-{rank}.json").read_text())


class WatchedSession(Session):
    """Records what the engine really did, read from its own objects."""

    poisoned_step = None
    """At this step the last rank's strong views are NaN."""

    def __init__(self, job):
        super().__init__(job)
        step_as_usual = self.trainer.step

        def step(number, batch):
            if number == self.poisoned_step and job.ranks.rank == job.ranks.size - 1:
                batch.views["strong"] = batch.views["strong"] * torch.nan
            return step_as_usual(number, batch)

        self.trainer.step = step
        self.activations = set()
        convolution = next(m for m in self.trainer.backend.model.modules() if isinstance(m, torch.nn.Conv2d))
        convolution.register_forward_hook(lambda _module, _inputs, output: self.activations.add(str(output.dtype)))

    def final_weights(self):
        backend, bank = self.trainer.backend, getattr(self.trainer.method, "bank", None)

        def local(tensor):
            return getattr(tensor, "ds_tensor", tensor.to_local() if hasattr(tensor, "to_local") else tensor).numel()

        moments = [moment for held in backend.optimizer.state.values() for moment in held.values() if moment.ndim]
        facts = {
            "engine": type(backend.model).__name__,
            "stage": getattr(backend.model, "zero_optimization_stage", int)(),
            "parameter_share": sum(map(local, backend.model.parameters())) / sum(backend.sizes.values()),
            "optimizer_share": sum(map(local, moments)) / sum(backend.sizes.values()),
            "bank_rows": bank and bank.filled.numel(),
            "activations": sorted(self.activations),
            "micro_batches": self.trainer.micro_batches,
        }
        (Path(self.job.config.run_dir) / f"evidence-{self.job.ranks.rank}.json").write_text(json.dumps(facts))
        return super().final_weights()


if __name__ == "__main__":
    loop.Session = WatchedSession
    for job in json.loads(Path(sys.argv[1]).read_text()):
        WatchedSession.poisoned_step = job.pop("poisoned_step", None)
        train(**job)
    torch.distributed.destroy_process_group()
