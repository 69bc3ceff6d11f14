"""Where a step's time goes: a trace of a few steps, and the arithmetic that the network needs (MFU)."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils.flop_counter import FlopCounterMode

from pivotalign_scale.io.atomic import write_atomically, writing
from pivotalign_scale.models import Heads, Network
from pivotalign_scale.terminal import say

WARM_UP_STEPS, TRACED_STEPS = 10, 5
LISTED, NAME_WIDTH = 15, 80
# The makers' dense TFLOP/s, in bf16 or fp16 and in fp32. The first name that matches counts.
PEAK_TFLOPS = {
    "H100 PCIe": (756, 51),
    "H100 NVL|H200 NVL": (835, 60),
    "H100|H200|GH200": (989, 67),
    "B200": (2250, 75),
    "A100": (312, 19.5),
    "A40": (149.7, 37.4),
    "A10": (125, 31.2),
    "L40S": (362, 91.6),
    "L4": (121, 30.3),
    "V100-SXM2": (125, 15.7),
    "T4": (65, 8.1),
}


@contextmanager
def profiling(folder: Path, steps: range, device: torch.device) -> Iterator[Callable[[], None]]:
    """Yields what to call after each of `steps`. A short run has a shorter warm-up."""
    traced = min(TRACED_STEPS, len(steps))
    skipped = min(WARM_UP_STEPS, len(steps) - traced)
    first, on_gpu, done = steps.start + skipped + 1, device.type == "cuda", 0

    def save(profiler: profile) -> None:
        if done < skipped + traced:  # The run has stopped first.
            return
        trace = folder / f"step-{first:09}.trace.json.gz"
        with writing(trace):
            folder.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(trace))
        table = costliest(profiler, traced, on_gpu)
        write_atomically(folder / f"step-{first:09}.txt", f"{table}\n".encode())
        say(f"Steps {first:,} to {first + traced - 1:,} are traced in {trace}, which Perfetto opens.\n{table}")

    def step() -> None:
        nonlocal done
        done += 1
        profiler.step()

    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    plan = schedule(wait=max(0, skipped - 1), warmup=min(1, skipped), active=traced, repeat=1)
    with profile(activities=activities, schedule=plan, on_trace_ready=save) as profiler:
        yield step


def costliest(profiler: profile, steps: int, on_gpu: bool) -> str:
    """A GPU's kernels or a CPU's operators, each by its own time without that of those it calls."""
    kind = DeviceType.CUDA if on_gpu else DeviceType.CPU
    costs = [
        (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.count, event.key)
        for event in profiler.key_averages()
        if event.device_type == kind and not event.is_user_annotation
    ]
    total = sum(microseconds for microseconds, _, _ in costs) or 1
    lines = [
        f"{microseconds / total:6.1%} {microseconds / 1000 / steps:10,.2f} {calls / steps:13,.0f}  {name[:NAME_WIDTH]}"
        for microseconds, calls, name in sorted(costs, reverse=True)[:LISTED]
    ]
    return "\n".join([f" Share  ms a step  Calls a step  {'Kernel' if on_gpu else 'Operator'}", *lines])


@torch.no_grad()
def forward_flops(network: Network) -> int:
    """Of one view through what trains, while that is still on the host."""
    size, model = network.spec.preprocessing.size, network.trained_part()
    # The counter does not see into the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for module in model.modules():  # A pivot vote is no part of training.
            module.training = isinstance(module, Heads)
        model(torch.zeros(1, network.encoder.whitened_width) if network.spec.frozen else torch.zeros(1, 3, size, size))
    return counter.get_total_flops()


def step_flops(forward: int, views: int, with_gradient: int) -> int:
    """A backward pass counts as two forward ones. As is usual, recomputed activations do not count."""
    return forward * (views + 2 * with_gradient)


def peak_flops(device: torch.device, precision: str) -> float | None:
    """A second. None for a CPU, a slice of a GPU, or a GPU that is not listed."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    for models, (mixed, fp32) in PEAK_TFLOPS.items():
        if re.search(rf"\b({models})\b", name) and "MIG" not in name:
            return 1e12 * (fp32 if precision == "fp32" else mixed)
    return None
