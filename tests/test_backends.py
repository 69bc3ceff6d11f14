"""Every back end on two real gloo ranks, against one process. DDP is in `make test`; the rest are slow."""

import pytest
import torch

from pivotalign_scale.runs import RunFolder
from tests import runs
from tests.runs import BATCHNORM_AND_DROP_PATH, SMOOTH, assert_same_run, tiny, train
from tests.watched import evidence, train_on_ranks

BACKENDS = ["ddp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fsdp2", "zero1", "zero2", "zero3"))]
VIT = [
    "model.backbone=vit_tiny_patch16_224",
    "model.options={depth: 2, embed_dim: 24, patch_size: 4}",
    "optimizer={name: adamw, lr: 1e-4, layer_decay: 0.8, clip_norm: 0.5}",
    "method.teacher=true",
]
PRINTED = [*SMOOTH, "method.weak_gradient=true", "optimizer.clip_norm=1"]
# No image is confident and the projector has no ReLU: one choice that rounding tips would outweigh all else.
SYNCED = [
    "train.sync_batchnorm=true",
    "method={teacher: true, threshold: 0.9}",
    "model.projector=linear",
    "optimizer.lr=0.001",
]
# Both without ReLU or max-pool. EfficientNet's layers are timm's, which hold the activation too.
BATCHNORMS = {
    "torchs": [
        *SYNCED,
        "model={backbone: test_resnet, options: {act_layer: silu, replace_stem_pool: true}}",
        "views.size=48",
    ],
    "timms": [*SYNCED, "model.backbone=test_efficientnet", "views.size=48"],
}
# Each case: the settings, then what only the two ranks add.
CASES = {
    "plain": (SMOOTH, []),
    "printed": (PRINTED, []),
    "accumulated": (PRINTED, ["train.micro_batch=2", "train.activation_checkpointing=true"]),
    "sliced": ([*SMOOTH, "method.cluster_slices=4"], []),
    "vit": (VIT, ["train.activation_checkpointing=true"]),
    "mixup": ([*SMOOTH, "method={mixup: 0.8, label_smoothing: 0.1}"], ["train.micro_batch=2"]),
    "fixmatch": ([*SMOOTH, "method.name=fixmatch", "method.align=true", "method.class_prior=auto"], []),
}
RESUMED = {
    "batchnorm": BATCHNORM_AND_DROP_PATH,
    "adamw_fp16": [*VIT, "train.precision=fp16", "method.cluster_slices=4"],
}
TIMM_BACKBONES = ["test_resnet", "test_efficientnet"]


def frozen(one_process):
    start = f"model={{freeze: true, init_from: {one_process}/plain}}"
    return [*SMOOTH, start, f"data.cache_dir={one_process}", "train.micro_batch=2"]


@pytest.fixture(scope="module")
def one_process(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_process")
    for name, (settings, _) in CASES.items():
        train(tiny(digits, folder / name, *settings), ranks=runs.Ranks())
    for name, settings in BATCHNORMS.items():
        train(tiny(digits, folder / name, *settings), ranks=runs.Ranks())
    train(tiny(digits, folder / "frozen", *frozen(folder)), ranks=runs.Ranks())
    return folder


@pytest.fixture(scope="module", params=BACKENDS)
def two_ranks(request, digits, one_process, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param, numbered=False)

    def job(name, settings, stop_after=None):
        return {
            "overrides": tiny(digits, folder / name, f"train.backend={request.param}", *settings),
            "stop_after": stop_after,
        }

    jobs = [job(name, settings + extra) for name, (settings, extra) in CASES.items()]
    for name, settings in RESUMED.items():
        jobs += [job(name, settings), *(job(f"{name}_resumed", settings, stop) for stop in (3, 7, None))]
    jobs += [job(name, [f"model.backbone={name}", "views.size=32", "train.steps=3"]) for name in TIMM_BACKBONES]
    jobs += [job(name, settings) for name, settings in BATCHNORMS.items()]
    jobs.append(job("own_batchnorm", [*BATCHNORMS["torchs"], "train.sync_batchnorm=false"]))
    jobs.append(job("frozen", frozen(one_process)))
    jobs.append(job("before_the_poison", [], stop_after=4))
    jobs.append(job("after_the_poison", [], stop_after=5) | {"poisoned_step": 4})
    jobs.append(job("poisoned", []) | {"poisoned_step": 4})
    train_on_ranks(folder, jobs)
    return folder


@pytest.mark.parametrize("case", [*CASES, "frozen"])
def test_two_ranks_give_the_weights_ema_and_bank_of_one_process(two_ranks, one_process, case):
    assert_same_run(two_ranks / case, one_process / case, 1e-4)
    ours, theirs = RunFolder(two_ranks / case), RunFolder(one_process / case)
    assert any(0 < row["mask_rate"] < 1 for row in ours.metrics())
    assert [row["loss"] for row in ours.metrics()] == pytest.approx([row["loss"] for row in theirs.metrics()], rel=1e-4)
    assert (ours.summary()["world_size"], ours.summary()["backend"]) == (2, two_ranks.name)
    assert ours.summary()["eval_images"] == theirs.summary()["eval_images"]


def test_only_synchronised_batchnorm_gives_the_weights_of_one_process(two_ranks, one_process):
    def assert_close(ours, theirs):
        torch.testing.assert_close(
            runs.weights(two_ranks / ours), runs.weights(one_process / theirs), atol=1e-4, rtol=0
        )

    for name in BATCHNORMS:
        assert_close(name, name)
    with pytest.raises(AssertionError, match="not close"):
        assert_close("own_batchnorm", "torchs")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "fsdp2"])
def test_compiled_ranks_give_the_weights_of_one_eager_process(digits, tmp_path, backend):
    """Inductor itself, with the collectives of BatchNorm and of the targets inside its graphs."""
    small = ["train={sync_batchnorm: true, steps: 3}", "method={teacher: true, cluster_slices: 2}"]
    train(tiny(digits, tmp_path / "eager", *small), ranks=runs.Ranks())
    compiled = tiny(digits, tmp_path / "compiled", *small, f"train={{compile: true, backend: {backend}}}")
    train_on_ranks(tmp_path, [{"overrides": compiled}])
    assert evidence(tmp_path / "compiled", 1)["graphs"] >= 9
    assert_same_run(tmp_path / "compiled", tmp_path / "eager", 1e-4)


@pytest.mark.parametrize("rank", [0, 1])
def test_sharding_accumulation_and_precision_were_really_on(two_ranks, rank):
    engine, stage, parameters, optimizer = {
        "ddp": ("DistributedDataParallel", 0, 1, 1),
        "fsdp2": ("FSDPNetwork", 0, 0.5, 0.5),
        "zero1": ("DeepSpeedEngine", 1, 1, 0.5),
        "zero2": ("DeepSpeedEngine", 2, 1, 0.5),
        "zero3": ("DeepSpeedEngine", 3, 0.5, 0.5),
    }[two_ranks.name]
    facts = evidence(two_ranks / "plain", rank)
    assert (facts["engine"], facts["stage"], facts["bank_rows"]) == (engine, stage, 72 // 2)
    shares = [facts[f"{name}_share"] for name in ("parameter", "optimizer", "ema")]
    assert shares == pytest.approx([parameters, optimizer, optimizer], abs=0.01)
    assert runs.state(two_ranks / "plain")["method/bank.filled"].all()
    assert facts["activations"] == ["torch.float32"]
    assert evidence(two_ranks / "adamw_fp16", rank)["activations"] == ["torch.float16"]
    assert evidence(two_ranks / "accumulated", rank)["micro_batches"] == 2
    # In each of ten steps, each of two micro-batches: the weak view, the training pass and its recomputation.
    assert evidence(two_ranks / "accumulated", rank)["passes"] == 10 * 2 * 3


@pytest.mark.parametrize("backbone", TIMM_BACKBONES)
def test_timm_backbones_with_batchnorm_train(two_ranks, backbone):
    weights = runs.weights(two_ranks / backbone)
    assert RunFolder(two_ranks / backbone).summary()["skipped_steps"] == 0
    assert all(tensor.isfinite().all() for tensor in weights.values()) and weights["backbone.bn1.running_mean"].any()


@pytest.mark.parametrize("case", RESUMED)
def test_resuming_at_unscheduled_steps_is_bit_identical(two_ranks, case):
    assert_same_run(two_ranks / f"{case}_resumed", two_ranks / case)
    assert RunFolder(two_ranks / case).summary()["skipped_steps"] < 5


def test_a_non_finite_loss_on_one_rank_changes_nothing_on_any(two_ranks):
    after, before = runs.state(two_ranks / "after_the_poison"), runs.state(two_ranks / "before_the_poison")
    assert RunFolder(two_ranks / "poisoned").summary()["skipped_steps"] == 1, "the later steps must be taken"
    for name, tensor in after.items():
        assert tensor.isfinite().all() and (name.startswith("ema") or torch.equal(tensor, before[name])), name


@pytest.mark.slow
def test_a_run_moves_between_back_ends_and_rank_counts(digits, one_process, tmp_path):
    def settings(name, case, backend):
        return tiny(digits, tmp_path / f"{name}_{case}", *CASES[case][0], f"train.backend={backend}")

    cases, jobs = ("plain", "vit"), []
    for case in cases:
        train(settings("up", case, "ddp"), stop_after=4, ranks=runs.Ranks())
        jobs += [
            {"overrides": settings("up", case, "zero3")},
            {"overrides": settings("down", case, "zero3"), "stop_after": 5},
            {"overrides": settings("across", case, "fsdp2"), "stop_after": 5},
            {"overrides": settings("across", case, "zero2")},
        ]
    assert "Resuming after step 5" in train_on_ranks(tmp_path, jobs)
    for case in cases:
        train(settings("down", case, "ddp"), ranks=runs.Ranks())
        for name in ("up", "down", "across"):
            assert_same_run(tmp_path / f"{name}_{case}", one_process / case, 1e-4)


@pytest.mark.slow
def test_batchnorm_in_bf16_scores_as_one_process_does(digits, tmp_path):
    def settings(name):
        longer = "train={precision: bf16, steps: 200, batch_size: 32, unlabelled_ratio: 1, log_every: 100}"
        return tiny(digits, tmp_path / name, longer, "data.labels=500", "method.threshold=0.95", "optimizer.lr=0.05")

    names = ["ddp", "fsdp2", "zero1", "zero2", "zero3"]
    alone = train(settings("alone"), ranks=runs.Ranks())["top1"]
    train_on_ranks(tmp_path, [{"overrides": [*settings(name), f"train.backend={name}"]} for name in names])
    scores = {name: RunFolder(tmp_path / name).summary()["top1"] for name in names}
    print(alone, scores)
    assert alone > 90 and all(abs(score - alone) <= 2 for score in scores.values()), (alone, scores)
    assert all(evidence(tmp_path / name, 1)["activations"] == ["torch.bfloat16"] for name in names)


@pytest.mark.slow
def test_four_ranks_resume_and_match_one_process(digits, one_process, tmp_path):
    """With more than two, the order of a sum matters, and DDP lays its buckets out anew after its first step."""
    backends, jobs = ("ddp", "fsdp2", "zero2", "zero3"), []
    for backend in backends:
        for name, stop_after in [(backend, None), (f"{backend}_resumed", 3), (f"{backend}_resumed", None)]:
            settings = tiny(digits, tmp_path / name, *CASES["vit"][0], f"train.backend={backend}")
            jobs.append({"overrides": settings, "stop_after": stop_after})
    train_on_ranks(tmp_path, jobs, count=4)
    for backend in backends:
        assert RunFolder(tmp_path / backend).summary()["world_size"] == 4
        assert_same_run(tmp_path / f"{backend}_resumed", tmp_path / backend, 1e-6 if backend == "ddp" else 0)
        assert_same_run(tmp_path / backend, one_process / "vit", 1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_ready_accelerate_configs_choose_the_back_end(digits, tmp_path, backend):
    launcher = runs.accelerate("--config_file", f"launch/{backend}.yaml", "--num_processes", 2)
    runs.run([*launcher, "launch/train.py", "--config", "configs/digits.yaml", *tiny(digits, tmp_path)])
    summary = RunFolder(tmp_path).summary()
    assert (summary["backend"], summary["world_size"]) == (backend, 2)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fsdp2", "zero3"])
def test_a_sharded_back_end_also_runs_without_a_launcher(digits, one_process, tmp_path, backend):
    run_dir = tmp_path / "run"
    runs.forked(1, tmp_path / "log", tiny(digits, run_dir, *SMOOTH, f"train.backend={backend}")).finish()
    assert RunFolder(run_dir).summary()["backend"] == backend
    assert_same_run(run_dir, one_process / "plain", 1e-4)
