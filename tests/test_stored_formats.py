"""What the releases wrote must keep opening. The fixtures are never regenerated."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from pivotalign_scale import UserError, load, train
from pivotalign_scale.data.shards import open_dataset
from pivotalign_scale.io.images import decode
from pivotalign_scale.runs import RunFolder
from tests import runs


@pytest.fixture(params=["run", "frozen_run", "../format_2/frozen_run", "../format_3/run"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(runs.ROOT / "tests/fixtures", tmp_path / "copy") / "format_1")
    return RunFolder(request.param)


def test_the_shards_open_whole(stored):
    dataset = open_dataset("shards")
    assert (dataset.classes, dataset.fingerprint) == (["cat", "dog", "emu"], stored.record().data_fingerprint)
    assert [decode(dataset.pool.read(index)).shape for index in range(len(dataset.pool))] == [(8, 8, 3)] * 12


def test_the_finished_run_gives_its_score(stored):
    assert load(stored.path).evaluate().top1 == pytest.approx(stored.summary()["top1"])


def test_the_checkpoint_resumes_to_the_stored_weights(stored, capsys):
    assert_resumes(stored, capsys)


def test_a_set_of_format_2_and_a_run_of_format_4(tmp_path, capsys):
    """The images are deep and not square, and the holdout has a copy in it."""
    home = shutil.copytree(runs.ROOT / "tests/fixtures/format_4", tmp_path / "copy")
    dataset, stored, model = open_dataset(home / "shards"), RunFolder(home / "run"), load(home / "run")
    assert [decode(dataset.pool.read(index), 1).shape for index in range(len(dataset.pool))] == [(8, 12, 1)] * 13
    assert (model.evaluate().top1, model.evaluate().eval_images) == (75, 4)
    assert model.evaluate(include_training=True).seen_images_scored == 9
    assert model.predict(home / "hot.tif")[0][1:3] == ("hot", pytest.approx(0.34615, abs=1e-4))
    assert_resumes(stored, capsys)


def assert_resumes(stored, capsys):
    expected = {name: weights.clone() for name, weights in runs.weights(stored.path).items()}
    shutil.rmtree(stored.checkpoints / "step-000000010")
    for name in ("model.safetensors", "summary.json"):
        (stored.path / name).unlink()
    train(str(stored.path / "config.yaml"))
    assert "Resuming after step 5" in capsys.readouterr().out
    # Loose, as another processor may round a ReLU the other way.
    torch.testing.assert_close(runs.weights(stored.path), expected, atol=0.02, rtol=0.02)


def test_a_default_that_has_changed_does_not_reach_a_run_that_began_under_the_old_one(stored, tmp_path):
    config = stored.config()
    assert config.model.whiten == (stored.record().format == 2) and not config.model.fit_positions
    assert config.method.class_prior != "auto"
    # Its user's own recipe, which never named them.
    settings = config.model_dump()
    for section, key in (
        ("model", "whiten"),
        ("model", "fit_positions"),
        ("method", "cluster_power"),
        ("views", "eval_crop"),
    ):
        del settings[section][key]
    settings["run_dir"] = str(stored.path)
    assert train(settings) == stored.summary()
    with pytest.raises(UserError, match=r"method\.cluster_power was [12]\.0 and is now 3\.0"):
        train(settings, {"method.cluster_power": 3})


def test_an_unfinished_frozen_run_of_format_5_on_a_set_that_has_grown(tmp_path, monkeypatch):
    """The run that it started from is gone, and so are its features."""
    monkeypatch.chdir(shutil.copytree(runs.ROOT / "tests/fixtures/format_5", tmp_path / "copy"))
    pool = open_dataset("shards").pool
    assert sorted(pool.arrivals()[:, 1]) == [42] * 42 + [46] * 4
    (first,) = load("run").predict(pool.read(pool.names().index("0")))
    assert first[1:] == ("cat", pytest.approx(0.98924, abs=1e-4), 2)
    assert train("run/config.yaml")["top1"] == 100
    torch.testing.assert_close(runs.weights("run"), load_file("finished.safetensors"), atol=0.002, rtol=0.002)


def test_an_unfinished_anchored_run_of_format_6(tmp_path, monkeypatch):
    """It reads two layers of a transformer, whose starting weights and features are gone."""
    monkeypatch.chdir(shutil.copytree(runs.ROOT / "tests/fixtures", tmp_path / "copy") / "format_6")
    pool = open_dataset("../format_5/shards").pool
    (first,) = load("run").predict(pool.read(pool.names().index("0")))
    assert first[1:] == ("cat", pytest.approx(0.98902, abs=1e-4), 1)
    assert train("run/config.yaml")["labels_only_top1"] == 100
    torch.testing.assert_close(runs.weights("run"), load_file("finished.safetensors"), atol=0.002, rtol=0.002)


def test_the_frozen_recipe_goes_on_with_a_run_that_it_began_before_the_anchor(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(runs.ROOT / "tests/fixtures/format_5", tmp_path / "copy"))
    settings = [
        "run_dir=run",
        "data={root: shards, cache_dir: cache}",
        "views.size=8",
        "model={backbone: small_cnn, pretrained: false, init_from: start, frozen_width: 8, embedding: 4}",
        "model.options.width=2",
        "method.bank_size=12",
        "train={steps: 10, batch_size: 2, unlabelled_ratio: 2, precision: fp32, trackers: []}",
    ]
    train("frozen", settings)
    torch.testing.assert_close(runs.weights("run"), load_file("finished.safetensors"), atol=0.002, rtol=0.002)
