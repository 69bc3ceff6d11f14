"""Training on a real GPU. `python -m benchmarks.gpu` runs these."""

import importlib.util

import pytest
import torch

from pivotalign_scale.distributed import Ranks
from pivotalign_scale.runs import RunFolder
from pivotalign_scale.training.logs import RunningMetrics
from tests.runs import SMOOTH, tiny, train, trainer_for, weights

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def eager(digits, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("eager")
    train(tiny(digits, run_dir, *SMOOTH))
    return run_dir


def assert_close(run_dir, expected):
    """A GPU sums in another order, and its scatter-adds in no fixed one."""
    torch.testing.assert_close(weights(run_dir), weights(expected), atol=1e-3, rtol=0)
    losses = [[row["loss"] for row in RunFolder(folder).metrics()] for folder in (run_dir, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns(digits, tmp_path, precision):
    summary = train([f"data.root={digits}", f"run_dir={tmp_path}", "train.steps=500", f"train.precision={precision}"])
    assert summary["precision"] == precision and summary["top1"] > 85 and summary["skipped_steps"] < 20


def test_a_bf16_step_never_waits_for_the_gpu(digits):
    ranks = Ranks.join()
    run = trainer_for(tiny(digits, "unused", "train.precision=bf16"), ranks)
    metrics, batches = RunningMetrics(run.method, 1), run.loader.batches(range(6))
    try:
        for step in range(6):
            torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
            batch = next(batches)
            metrics.add(run.step(step, batch))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batch.labels.is_cuda and metrics.report(0)["skipped_steps"] == 0


def test_the_gpu_agrees_with_the_cpu(digits, eager, tmp_path):
    train(tiny(digits, tmp_path, *SMOOTH), ranks=Ranks())
    assert_close(tmp_path, eager)


@pytest.mark.parametrize("backend", ["fsdp2", "zero1", "zero2", "zero3", "ddp"])
def test_each_back_end_trains_and_resumes_over_nccl(digits, eager, tmp_path, backend):
    if backend.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    settings = tiny(digits, tmp_path, *SMOOTH, f"train.backend={backend}")
    train(settings, stop_after=3)
    assert train(settings)["backend"] == backend
    assert torch.distributed.get_backend() == "nccl"  # The first sharded back end made the group.
    assert_close(tmp_path, eager)


def test_a_frozen_run_agrees_with_the_cpu(digits, eager, tmp_path):
    frozen = *SMOOTH, f"model={{freeze: true, init_from: {eager}}}", "train.steps=100"
    gpu, cpu = (
        train(tiny(digits, tmp_path / name, *frozen, f"data.cache_dir={tmp_path}/{name}-cache"), ranks=ranks)
        for name, ranks in (("gpu", None), ("cpu", Ranks()))
    )
    for key in "top1", "labels_only_top1":
        assert gpu[key] == pytest.approx(cpu[key], abs=3)


def test_compiled_equals_eager(digits, eager, tmp_path):
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    train(tiny(digits, tmp_path, *SMOOTH, "train.compile=true"))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before
    assert_close(tmp_path, eager)
