"""Position embeddings fitted to a frozen transformer's small input."""

import shutil

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn.functional import cosine_similarity

from pivotalign_scale import cli, load
from pivotalign_scale.frozen import fitting
from pivotalign_scale.frozen.fitting import POSITIONS
from pivotalign_scale.runs import RunFolder
from pivotalign_scale.runs.weights import fitted_weights
from tests import runs, standins
from tests.prepared import prepared
from tests.runs import assert_same_run, train, weights


@pytest.fixture
def frozen(tmp_path, monkeypatch):
    """Settings for a run of a small ViT that was made for 224 px."""
    monkeypatch.setattr(fitting, "STEPS", 20)
    standins.class_folders(tmp_path / "source", side=64)
    prepared(tmp_path / "source", tmp_path / "shards")
    torch.manual_seed(0)
    state = timm.create_model("vit_tiny_patch16_224", depth=1).state_dict()
    save_file(state | {"pos_embed": 20 * state["pos_embed"]}, tmp_path / "vit.safetensors")
    return lambda name, *more: [
        f"data={{root: {tmp_path / 'shards'}, cache_dir: {tmp_path / 'cache'}}}",
        f"model={{backbone: vit_tiny_patch16_224, options: {{depth: 1}}, pretrained: {tmp_path / 'vit.safetensors'}}}",
        "train={steps: 4, batch_size: 2, unlabelled_ratio: 1, precision: fp32, trackers: []}",
        "views.size=32",
        "model.layers=[]",
        f"run_dir={tmp_path / name}",
        *more,
    ]


def test_only_the_positions_change_and_the_features_come_closer_to_those_at_224_px(frozen, tmp_path):
    cases = {"fitted": [], "plain": ["model.fit_positions=false"], "large": ["views.size=224"]}
    features = {}
    for name, overrides in cases.items():
        train(frozen(name, *overrides), recipe="frozen")
        features[name] = torch.from_numpy(load(tmp_path / name).embed(tmp_path / "source/val", features=True)[1])
    fitted, plain = weights(tmp_path / "fitted"), weights(tmp_path / "plain")
    assert [name for name in fitted if name.startswith("backbone.") and not fitted[name].equal(plain[name])] == [
        POSITIONS
    ]
    distance = {name: 1 - cosine_similarity(features[name], features["large"]).mean() for name in ("fitted", "plain")}
    assert distance["fitted"] < 0.7 * distance["plain"]
    assert POSITIONS not in fitted_weights(RunFolder(tmp_path / "large"))


def test_a_run_needs_no_cache_to_be_used_or_resumed(frozen, tmp_path):
    train(frozen("whole"), recipe="frozen")
    train(frozen("stopped"), stop_after=2, recipe="frozen")
    shutil.rmtree(tmp_path / "cache")
    assert (
        load(tmp_path / "stopped")
        .network.encoder.get_parameter(POSITIONS)
        .equal(weights(tmp_path / "whole")[POSITIONS])
    )
    assert load(tmp_path / "whole").evaluate().top1 == RunFolder(tmp_path / "whole").summary()["top1"]
    train(frozen("stopped"), recipe="frozen")
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.slow
def test_two_ranks_share_one_fit(frozen, tmp_path):
    with runs.ForkedRanks(2, tmp_path / "log", cli.main, ["train", "--config", "frozen", *frozen("two")]) as job:
        assert job.wait(200) == [0, 0]
    assert RunFolder(tmp_path / "two").summary()["world_size"] == 2
    assert fitted_weights(RunFolder(tmp_path / "two"))[POSITIONS].equal(weights(tmp_path / "two")[POSITIONS])
    assert len(list(tmp_path.glob("cache/features/*/centres"))) == 1, "the ranks had the same weights"
