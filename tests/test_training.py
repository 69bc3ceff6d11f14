"""Whole runs in one process: every recipe, every method, and what a run leaves behind."""

import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.forked import ForkedRanks
from pivotalign_scale import cli, load
from pivotalign_scale.config.recipes import RECIPES, flatten, load_config
from pivotalign_scale.errors import UserError
from pivotalign_scale.io.listing import find_images
from pivotalign_scale.models import Encoder, Network
from pivotalign_scale.models.spec import describe
from pivotalign_scale.runs import RunFolder
from pivotalign_scale.training.setup import Setup
from tests import standins
from tests.prepared import prepared
from tests.runs import assert_same_run, tiny, train, weights

SHORT = [
    "train.steps=2",
    "train.batch_size=2",
    "train.unlabelled_ratio=1",
    "train.precision=fp32",
    "method.bank_size=8",
]

SETS = {
    "fashion_mnist_40": standins.idx,
    "cifar10_40": standins.cifar,
    "cifar10_250": lambda root: standins.cifar(root, train=300),
    "cifar100_400": lambda root: standins.cifar(root, classes=100, train=500),
    "stl10_40": standins.stl10,
    "stl10_1000": standins.stl10,
    "imagenet_1pct": standins.imagenet_tars,
    "imagenet_10pct": standins.imagenet_folders,
    "imagenet_10pct_large_batch": standins.imagenet_kaggle,
    "imagenet_pilot": standins.imagenet_folders,
}
# Its own test starts it from a small network's weights.
VIT_B = "imagenet_10pct_vit_b"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    standins.class_folders(root / "source", unlabelled=6, side=32)
    prepared(root / "source", root / "shards")
    return root


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Overrides for a small ViT with weights in a file, so that no hub is needed."""
    path = tmp_path_factory.mktemp("weights") / "vit.safetensors"
    save_file(timm.create_model("test_vit").state_dict(), path)
    return ["model.backbone=test_vit", f"model.pretrained={path}", "views.size=32"]


def test_every_recipe_is_covered_here():
    twins = {f"{name}_fixmatch" for name in (*SETS, VIT_B) if name.startswith("imagenet")}
    assert {path.stem for path in RECIPES.glob("*.yaml")} == {
        *SETS,
        VIT_B,
        *twins,
        "digits",
        "as_printed",
        "frozen",
        "finetune",
    }


def differences(recipe, other):
    ours, theirs = (flatten(load_config(name).model_dump()) for name in (recipe, other))
    return {key for key in ours | theirs if ours.get(key) != theirs.get(key)} - {"run_dir"}


def test_the_pilot_differs_only_in_size_and_a_control_only_in_its_method():
    sizes = {"model.backbone", "views.size", "method.bank_size", "train.batch_size", "train.steps"}
    assert differences("imagenet_pilot", "imagenet_10pct") == sizes | {
        "data.root",
        "train.log_every",
        "train.eval_every",
    }
    for twin in RECIPES.glob("*_fixmatch.yaml"):
        assert differences(twin, twin.stem.removesuffix("_fixmatch")) == {"method.name", "method.align"}


@pytest.mark.parametrize("recipe", [VIT_B, f"{VIT_B}_fixmatch"])
def test_the_vit_recipe_trains_under_fsdp2(folders, pretrained, tmp_path, recipe):
    settings = [
        f"data.root={folders / 'shards'}",
        "data.labels=all",
        f"run_dir={tmp_path / 'run'}",
        *SHORT,
        *pretrained,
    ]
    ForkedRanks(1, tmp_path / "log", cli.main, ["train", "--config", recipe, *settings]).finish()
    summary = RunFolder(tmp_path / "run").summary()
    assert (summary["backend"], summary["steps"], summary["skipped_steps"]) == ("fsdp2", 2, 0)


def test_mixup_refuses_an_odd_share(digits, tmp_path):
    with pytest.raises(UserError, match="takes 1 labelled ones at once"):
        train(tiny(digits, tmp_path, "method.mixup=1", "train.micro_batch=1"))


@pytest.mark.parametrize("recipe", SETS)
def test_a_recipe_trains_from_its_sets_own_layout(tmp_path, recipe):
    write = SETS[recipe]
    source = write(tmp_path / "source") or tmp_path / "source"
    dataset = prepared(source, tmp_path / "shards", keep_duplicates=True)
    summary = train([f"data.root={dataset.root}", f"run_dir={tmp_path / 'run'}", *SHORT], recipe=recipe)
    assert (summary["steps"], summary["skipped_steps"], summary["eval_images"]) == (2, 0, len(dataset.evaluation))


def test_the_pool_beats_the_labels_alone_and_the_run_folder_says_so(digits, tmp_path):
    settings = [f"data.root={digits}", "train.steps=500", "train.eval_every=200"]
    alone = train([*settings, f"run_dir={tmp_path / 'alone'}", "method.name=supervised"])
    summary = train([*settings, f"run_dir={tmp_path}"])
    assert summary["top1"] > max(85, alone["top1"] + 5)
    assert json.loads((tmp_path / "summary.json").read_text())["eval_images"] == 359

    rows = RunFolder(tmp_path).metrics()
    logged = {"loss", "loss_x", "loss_u", "loss_p", "loss_c", "mask_rate", "pseudo_label_accuracy", "pivot_use"}
    logged |= {"pivot_spread", "images_per_s", "data_wait", "top1"}
    assert logged <= rows[1].keys()
    assert logged <= set(EventAccumulator(str(tmp_path / "pivotalign")).Reload().Tags()["scalars"])
    assert rows[-1]["pivot_separation"] > rows[-1]["pivot_spread"] > 0.02


@pytest.mark.parametrize("method", ["pivotalign", "fixmatch", "comatch", "supervised"])
def test_hidden_pool_labels_cannot_affect_the_weights(folders, tmp_path, method):

    settings = [f"method.name={method}", "data.labels=6"]
    train(tiny(folders / "shards", tmp_path / "honest", *settings))
    with pytest.MonkeyPatch.context() as patch:
        as_usual = Setup.__init__

        def scramble(self, *arguments):
            as_usual(self, *arguments)
            self.dataset.pool.labels[:] = (self.dataset.pool.labels + 1) % 3

        patch.setattr(Setup, "__init__", scramble)
        train(tiny(folders / "shards", tmp_path / "scrambled", *settings))
    assert_same_run(tmp_path / "scrambled", tmp_path / "honest")
    shown = [
        [row.get("pseudo_label_accuracy") for row in RunFolder(tmp_path / name).metrics()]
        for name in ("honest", "scrambled")
    ]
    assert (shown[0] != shown[1]) == (method != "supervised")


def test_a_holdout_leaves_the_pool_and_gives_a_score(tmp_path, capsys):
    standins.class_folders(tmp_path / "source", val=0)
    root = prepared(tmp_path / "source", tmp_path / "shards").root
    assert train(tiny(root, tmp_path / "none", "data.labels=all"))["top1"] is None
    assert "There is no score" in capsys.readouterr().out
    summary = train(tiny(root, tmp_path / "held", "data.labels=all", "data.holdout=0.25"))
    assert (summary["eval_images"], summary["labelled_images"]) == (6, 18)
    assert summary["top1_interval"][0] <= summary["top1"] <= summary["top1_interval"][1]


def test_finetuning_starts_from_the_weights_file(folders, pretrained, tmp_path):
    train([f"data.root={folders / 'shards'}", f"run_dir={tmp_path}", *SHORT, *pretrained], recipe="finetune")
    start = timm.models.load_state_dict(pretrained[1].partition("=")[2])["blocks.0.mlp.fc1.weight"]
    assert 0 < (weights(tmp_path)["backbone.blocks.0.mlp.fc1.weight"] - start).abs().max() < 1e-3


def test_frozen_features_are_cached_by_data_weights_and_views(folders, pretrained, tmp_path, monkeypatch):
    passes = []
    as_usual = Encoder.forward
    monkeypatch.setattr(Encoder, "forward", lambda self, images: passes.append(images.any()) or as_usual(self, images))

    def computes(name, *overrides, **keywords):
        passes.clear()
        settings = [f"data.root={folders / 'shards'}", f"data.cache_dir={tmp_path / 'cache'}", *SHORT, *pretrained]
        train([*settings, f"run_dir={tmp_path / name}", *overrides], recipe="frozen", **keywords)
        return any(passes)  # A blank image is the trial of a network that is being built.

    torch.manual_seed(1)  # Earlier runs can leave the generator just as the fixture found it.
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "other.safetensors")
    assert computes("first")
    assert not computes("seed", "seed=1", "data.labels=6", "method.name=supervised")
    assert not computes("resumed", stop_after=1) and not computes("resumed")
    assert computes("strong", "method.name=fixmatch") and not computes("other", "method.name=comatch")
    assert computes("views", "method.name=fixmatch", "views.cutout=0.1")
    assert computes("weights", f"model.pretrained={tmp_path / 'other.safetensors'}")
    assert_same_run(tmp_path / "resumed", tmp_path / "first")
    shutil.rmtree(tmp_path / "cache")
    assert load(tmp_path / "first").evaluate().top1 == RunFolder(tmp_path / "first").summary()["top1"]


def test_init_from_matches_classes_by_name(folders, tmp_path):
    train(tiny(folders / "shards", tmp_path / "first", "data.labels=all"))
    standins.class_folders(tmp_path / "source", classes=("ant", "dog"))
    root = prepared(tmp_path / "source", tmp_path / "shards").root
    settings = ["data.labels=all", f"model.init_from={tmp_path / 'first'}", "optimizer.lr=1e-12"]
    train(tiny(root, tmp_path / "next", *settings))
    first, following = weights(tmp_path / "first"), weights(tmp_path / "next")
    for name in ("pivots", "classifier.weight"):
        torch.testing.assert_close(following[name][1], first[name][1])
    torch.testing.assert_close(following["backbone.blocks.0.0.weight"], first["backbone.blocks.0.0.weight"])
    with pytest.raises(UserError, match="has another backbone"):
        train(tiny(root, tmp_path / "other", *settings, "model.backbone=wrn_28_2"))


def test_original_files_give_the_same_answers_as_the_shrunk_shards(tmp_path):
    standins.class_folders(tmp_path / "source", side=80)
    dataset = prepared(tmp_path / "source", tmp_path / "shards", size=24)
    train(tiny(dataset.root, tmp_path / "run", "data.labels=all"))
    model, split = load(tmp_path / "run"), dataset.evaluation
    assert dataset.max_side == 24 and len(list(find_images(tmp_path / "source/val"))) == len(split)
    stored = model.embed([split.read(index) for index in range(len(split))])[1]
    assert (stored == model.embed([tmp_path / "source" / name for name in split.names()])[1]).all()


@pytest.mark.parametrize(("name", "parameters"), [("wrn_28_2", 1_466_320), ("wrn_37_2", 5_926_864)])
def test_the_wide_resnets_have_the_published_size(name, parameters):
    """USB's counts, less the 16 stem biases that BatchNorm would cancel."""
    assert sum(weight.numel() for weight in timm.create_model(name, num_classes=0).parameters()) == parameters


def test_the_pivots_vote_only_outside_training():
    config = load_config("digits", ["model.pivot_vote=1"])
    network, images = Network.build(describe(config, list("abcde"), 1)), 255 * torch.rand(32, 1, 16, 16)
    logits, embedding, pivots, *_ = network.eval()(images)
    assert logits.argmax(1).equal((embedding @ pivots.flatten(0, 1).T).argmax(1) // 3)
    torch.testing.assert_close(network.train()(images).logits, network.heads.classifier(network.encoder(images)))
