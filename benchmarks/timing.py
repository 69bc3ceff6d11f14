"""Medians with their spread, and a process of its own for each thing that is timed."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def seconds_each(work: Callable[[], object], device: torch.device, rounds: int, calls: int = 1) -> list[float]:
    """Seconds a call, for each round. The first round is the warm-up, and includes any compiling."""
    times = []
    for _ in range(1 + rounds):
        started = time.perf_counter()
        for _ in range(calls):
            work()
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - started) / calls)
    return times


def python(*arguments: object) -> str:
    """Run Python from the checkout, which need not be installed, and return what it printed."""
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
    return done.stdout


def apart(function: str, **arguments: Any) -> Any:
    """Call `module:function` in a new process, so that it has its own allocator settings and peak memory."""
    module, name = function.split(":")
    program = f"import json, sys, {module} as m; print(json.dumps(m.{name}(**json.loads(sys.argv[1]))))"
    return json.loads(python("-c", program, json.dumps(arguments, default=str)).splitlines()[-1])


def save(results: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=2) + "\n")


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])
