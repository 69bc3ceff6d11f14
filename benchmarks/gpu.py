"""Everything that needs a GPU, in one command of under nine minutes, offline.

    python -m benchmarks.gpu [--cifar10 FOLDER_OR_ARCHIVE] [--photos FOLDER] [--rehearse]

The stages run in order of worth, each in its own process with its own time limit, and each result is saved as it
comes. A stage that fails or overruns is recorded as such, and the rest go on. `--rehearse` runs them small, on CPU.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import peer
from benchmarks.timing import ROOT, save

BUDGET_S = 520
# The limits are a GPU's. Two cores need this many times as long, even for the small stages.
REHEARSAL_SLACK = 5
SMALL = ["--rounds", "1", "--set", "train.batch_size=2", "train.unlabelled_ratio=1", "method.bank_size=64"]


def stages(arguments: argparse.Namespace) -> list[tuple[str, int, list[Any]]]:
    """Name, time limit and Python's arguments."""
    out, small = arguments.out.resolve(), arguments.rehearse
    photos = ["--photos", arguments.photos.resolve()] if arguments.photos else []

    def throughput(name: str, workload: str, *sides: str, settings: tuple[str, ...] = ()) -> list[Any]:
        command = ["-m", "benchmarks.throughput", "--out", out / f"{name}.json", "--workloads", workload, *photos]
        return [
            *command,
            "--sides",
            *sides,
            *(SMALL if small else ["--rounds", "3"]),
            *(settings and ("--set", *settings)),
        ]

    against_peer = ("peer_best", "peer_shipped_printed") if peer.is_installed() else ()
    tests = ["tests/test_step_is_static.py", "-k", "recorder"] if small else ["-m", "cuda"]
    method = ["--classes", 10, "--bank", 512] if small else []
    # The large recipes run eager on both sides: compiling ResNet-50 twice would take most of the budget.
    eager = () if small else ("train.compile=false",)
    return [
        ("tests", 120, ["-m", "pytest", "-q", *tests]),
        ("cifar10", 130, throughput("cifar10", "cifar10", "ours", "ceiling", *against_peer)),
        ("accuracy", 80, ["-m", "benchmarks.gpu", "--out", out, "--train-for", 2 if small else 45, *_cifar(arguments)]),
        ("resnet50", 100, throughput("resnet50", "resnet50", "ours", "ceiling", *against_peer, settings=eager)),
        ("method", 50, ["-m", "benchmarks.method", "--only-ours", *method]),
        # One process with the whole bank: an upper bound for one of 32 ranks, which share Algorithm 3.
        ("method_at_44_views", 30, ["-m", "benchmarks.method", "--only-ours", "--batch", 4, *method]),
        ("views", 40, ["-m", "benchmarks.views", *(["--count", 8] if small else ["--device", "cuda", "--compile"])]),
        ("parts", 60, ["-m", "benchmarks.parts", "--work", out, *photos]),
    ]


def _cifar(arguments: argparse.Namespace) -> list[Any]:
    return ["--cifar10", arguments.cifar10.resolve()] if arguments.cifar10 else []


def run_stage(command: list[Any], seconds: float) -> dict[str, Any]:
    started = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [sys.executable, *map(str, command)], cwd=ROOT, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = "done" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            status = "out of time"
        output.seek(0)
        return {"status": status, "seconds": time.monotonic() - started, "output": output.read()[-8000:]}


def time_boxed_accuracy(source: Path | None, out: Path, seconds: float) -> dict[str, Any]:
    """`cifar10_40` with as many steps as fit, so that its schedule still ends. The step count comes from a trial."""
    from benchmarks import images
    from pivotalign_scale.config.recipes import load_config
    from pivotalign_scale.data.prepare import prepare
    from pivotalign_scale.runs import RunFolder
    from pivotalign_scale.training import train

    root = out / "cifar10"
    if source:
        prepare(source, root)
    else:
        images.build(root, None, 32, 10)
        root /= "shards"
    trial = 50 if torch.cuda.is_available() else 1
    settings = [f"data.root={root}", "train.compile=false", f"train.log_every={trial}"]
    settings += [] if torch.cuda.is_available() else ["train.batch_size=2"]
    with tempfile.TemporaryDirectory() as scratch:
        train(load_config("cifar10_40", [*settings, f"run_dir={scratch}/trial", f"train.steps={2 * trial}"]))
        steps = max(1, int(seconds * trial / RunFolder(f"{scratch}/trial").metrics()[-1]["seconds"]))
        return train(load_config("cifar10_40", [*settings, f"run_dir={scratch}/run", f"train.steps={steps}"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cifar10", type=Path, help="without it, that stage trains on stand-ins and has no score")
    parser.add_argument("--photos", type=Path, help="full-size JPEGs (default: crops of scikit-learn's photographs)")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--stages", nargs="+", help="run only these")
    parser.add_argument("--out", type=Path, default=Path("results/gpu"))
    parser.add_argument("--train-for", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train_for:
        print(json.dumps(time_boxed_accuracy(arguments.cifar10, arguments.out, arguments.train_for), indent=2))
        return
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("there is no GPU; --rehearse runs on CPU")

    slack = REHEARSAL_SLACK if arguments.rehearse else 1
    deadline = time.monotonic() + slack * BUDGET_S
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    results: dict[str, Any] = {"device": device, "torch": torch.__version__, "cores": os.cpu_count()}
    for name, limit, command in stages(arguments):
        if name in (arguments.stages or [name]):
            results[name] = run_stage(command, max(0, min(slack * limit, deadline - time.monotonic())))
            save(results, arguments.out / "gpu.json")
            print(f"## {name}: {results[name]['status']}\n{results[name]['output']}", flush=True)
    sys.exit(any(isinstance(result, dict) and result["status"] != "done" for result in results.values()))


if __name__ == "__main__":
    main()
