# ruff: noqa: F811
"""Recipes, paths and numbers as people type them."""

import pytest
import torch

import pivotalign_scale as pa
from pivotalign_scale import PivotAlign, Ranks, UserError
from pivotalign_scale.config.recipes import load_config
from pivotalign_scale.data.workers import Workers
from pivotalign_scale.models import Network
from pivotalign_scale.models.spec import describe
from pivotalign_scale.training import footprint
from pivotalign_scale.training.step import TrainStep
from tests.runs import resolved, tiny, train
from tests.test_inference_runs import HOME, command, originals, shards, trained  # noqa: F401


def recipe(folder, text):
    (folder / "mine.yaml").write_text(text)
    return load_config(folder / "mine.yaml")


def test_dotted_keys_mix_with_nested_ones_and_a_base(tmp_path):
    (tmp_path / "parent.yaml").write_text("base: digits\ntrain.steps: 5\nmodel.options.width: 2\nviews:\n")
    config = recipe(tmp_path, "base: parent\ntrain: {steps: 6}\ntrain.ema: 0.5\nmodel: {options.depth: 3}\n")
    assert (config.train.steps, config.train.ema, config.train.batch_size, config.views.size) == (6, 0.5, 32, 16)
    assert config.model.options == {"width": 2, "depth": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train.steps: 5\ntrain: {steps: 6}", "'train.steps' is set twice"),
        ("train.steps: 5\ntrain.steps: 6", "duplicate key train.steps"),
        ("train: 5\ntrain.steps: 6", "'train' and 'train.steps' clash"),
        ("train.steps: 6\ntrain: 5", "'train' and 'train.steps' clash"),
        ("train.step: 5", "Unknown setting 'train.step'. Did you mean 'train.steps'"),
        ("train.steps=5", "`key: value` lines"),
        ("run_dir: ${SCRATCH}/a", r"'run_dir'.*oc\.env"),
        ("run_dir: a${", "'run_dir'"),
        ("run_dir: ''", "run_dir: A path is empty"),
        ("run_dir: ~runs/a", "run_dir: ~runs/a names no user's home"),
        ("run_dir: s3://bucket/a", "run_dir: s3://bucket/a is a URL"),
        ("1: 2", "Unknown setting '1'"),
    ],
)
def test_a_mistake_in_a_recipe_gets_one_line(tmp_path, text, message):
    with pytest.raises(UserError, match=message) as error:
        recipe(tmp_path, text)
    assert "\n" not in str(error.value)


def test_typed_paths_keep_their_names_but_null_and_references_keep_their_meaning():
    typed = ["run_dir=r${seed}/${x}${", "model.init_from=007", "model.pretrained=a: b.pt", "train.continue_from=null"]
    config = load_config("digits", ["seed=0", *typed])
    assert (config.run_dir, config.model.init_from, config.model.pretrained) == ("r0/${x}${", "007", "a: b.pt")
    assert config.train.continue_from is None
    assert load_config("digits", ["model.pretrained=True"]).model.pretrained is True
    assert load_config("digits", ["train="]) == load_config("digits")


@pytest.mark.parametrize("backbone", ["owner/name", "a:b/c", "local-dir:nowhere"])
def test_a_backbone_that_is_a_wrong_path_is_named(backbone):
    with pytest.raises(UserError, match=f"model.backbone={backbone} cannot be loaded"):
        describe(load_config("digits", [f"model.backbone={backbone}"]), ["a", "b"], 3)


def test_a_tilde_is_the_home_folder_everywhere(command, tmp_path, monkeypatch):
    trained("frozen")
    (home := tmp_path / "home").mkdir()
    for path in shards(), originals(), HOME / "backbone.safetensors":
        (home / path.name).symlink_to(path)
    (home / "base.yaml").write_text("base: digits\nmodel.pretrained: ~/backbone.safetensors\ndata.cache_dir: ~/cache")
    (home / "mine.yaml").write_text("base: ~/base.yaml\nmodel.freeze: true")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    start = ["train", "--config=~/mine.yaml"]
    command(*start, *tiny("~/shards", "~/a", "train.steps=1"))
    command(*start, *tiny("~/shards", "~/b", "train.steps=2", "train.continue_from=~/a"))
    command(*start, *tiny("~/shards", "~/c", "train.steps=1", "model.init_from=~/a"))
    command("evaluate", "~/a", "~/files", "--out=~/a.json")
    command("predict", "~/a", "~/files/test", "--out=~/a.csv")
    command("suggest", "~/a", "--count=1", "--data=~/shards", "--out=~/next.csv", "--images=~/next")
    command("export", "~/a", "--out=~/model")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert {"a.json", "a.csv", "next", "next.csv", "model", "cache", "b", "c"} < {path.name for path in home.iterdir()}


@pytest.mark.parametrize(
    "line", ["prepare self out", "prepare digits self", "evaluate self", "compare self", "train --config self",
             "train --config digits run_dir=self/a", "train --config digits model.pretrained=self"],
)  # fmt: skip
def test_a_link_to_itself_is_named(command, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "self").symlink_to("self")
    assert "is a link that leads back to itself" in command(*line.split(), fails=True)


@pytest.mark.parametrize(
    "override",
    [
        *(f"{key}={10**23}" for key in ("train.steps", "train.batch_size", "method.bank_size", "train.timeout_s")),
        *(f"seed={seed}" for seed in (2**64, -1)),
        *("train.batch_size=1000000", "train.unlabelled_ratio=4096", "method.bank_size=1000000000", "views.size=9000"),
        *("model.embedding=65000", "model.pivots_per_class=100000", "model.frozen_width=65000"),
        "model.frozen_views=4096",
    ],
)
def test_a_huge_number_is_named_before_any_memory_is_taken(digits, tmp_path, monkeypatch, override):
    monkeypatch.setattr(footprint, "free_bytes", lambda _: 10**8)
    monkeypatch.setattr(Network, "__init__", lambda *_: pytest.fail("the network was built"))
    frozen = ["model={freeze: true, pretrained: true}", "method.name=pivotalign"] if "frozen" in override else []
    with pytest.raises(UserError, match=override.partition("=")[0]) as error:
        train(tiny(digits, tmp_path, *frozen, "train.precision=auto", override))
    assert "\n" not in str(error.value)


def test_huge_numbers_that_cost_nothing_work(digits, tmp_path):
    settings = [f"seed={2**64 - 1}", f"train.steps={10**15}", f"method.align_window={10**30}", f"data.workers={10**30}"]
    train(tiny(digits, tmp_path, *settings), stop_after=2)
    assert (tmp_path / "checkpoints" / "step-000000002").is_dir()
    assert Workers(8, torch.device("cpu")).count == 8


def test_the_largest_real_job_is_within_the_limits():
    config = resolved("imagenet_10pct_large_batch", ["train={batch_size: 32768, precision: bf16}"], 21_841, 14_000_000)
    spec = describe(config, list(map(str, range(21_841))), 3)
    ranks = Ranks(size=1024, device=torch.device("cuda"), on_node=8)
    assert (
        sum(need.size for need in footprint.needs(config, spec, footprint.trace(spec), PivotAlign.views, ranks)) < 1e9
    )


def test_the_trace_counts_what_a_real_pass_keeps():
    spec, kept = describe(load_config("digits"), ["a", "b"], 1), {}
    backbone = Network.build(spec).encoder.backbone.eval()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
        features = backbone(torch.zeros(1, 3, 16, 16))
    weights = {tensor.data_ptr() for tensor in backbone.state_dict().values()}
    traced = footprint.trace(spec)
    assert traced.kept == pytest.approx(sum(t.numel() for at, t in kept.items() if at not in weights), rel=0.01)
    assert (traced.features, traced.weights) == (features.shape[1], sum(p.numel() for p in backbone.parameters()))


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    for name, text in {"own": "0::/job/step\n", "job/memory.max": "8000\n", "job/step/memory.max": "max\n"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(footprint, "CGROUPS", tmp_path)
    monkeypatch.setattr(footprint, "MEMBERSHIP", tmp_path / "own")
    assert footprint.free_bytes(ranks_on_node=4) == 2000


def gpu_is_full(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize("step", [lambda *_: torch.empty(2**58), lambda *_: bytearray(2**60), gpu_is_full])
def test_an_allocation_that_fails_names_the_settings(digits, tmp_path, monkeypatch, step):
    monkeypatch.setattr(TrainStep, "__call__", step)
    with pytest.raises(UserError, match=r"^Out of (GPU )?memory\. .*train\.batch_size"):
        pa.train(load_config("digits", tiny(digits, tmp_path)))
