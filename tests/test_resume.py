"""The run folder's rules, and the checkpoints in it."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from pivotalign_scale.distributed import Piece, Ranks
from pivotalign_scale.errors import UserError
from pivotalign_scale.runs import RunFolder
from pivotalign_scale.runs.checkpoints import Checkpoints, write_tensors
from tests.runs import BATCHNORM_AND_DROP_PATH, assert_same_run, forked, logged_steps, tiny, train

OFTEN = "train={checkpoint_every: 2, keep_checkpoints: 2}"


@pytest.fixture(scope="module")
def originals(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    train(tiny(digits, folder / "finished", OFTEN))
    train(tiny(digits, folder / "stopped", OFTEN), stop_after=6)
    return folder


@pytest.fixture
def stopped(originals, tmp_path):
    """A run with checkpoints of steps 4 and 6."""
    return shutil.copytree(originals / "stopped", tmp_path / "run")


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def checkpoints_in(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


@pytest.mark.parametrize("method", ["pivotalign", "fixmatch", "comatch", "supervised"])
def test_one_process_resumes_bit_identically(digits, tmp_path, method):
    settings = [*BATCHNORM_AND_DROP_PATH, f"method.name={method}", "train.steps=6"]
    train(tiny(digits, tmp_path / "unbroken", *settings))
    for stop_after in (3, None):
        train(tiny(digits, tmp_path / "resumed", *settings), stop_after)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


def test_a_changed_config_is_refused_naming_the_keys(digits, stopped):
    before = contents(stopped)
    with pytest.raises(UserError, match=r"optimizer.lr was 0.03 and is now 0.5; train.steps was 10 and is now 11\."):
        train(tiny(digits, stopped, "optimizer.lr=0.5", "train.steps=11", "train.log_every=7"))
    with pytest.raises(UserError, match=r"data\.labels gives other labelled images"):
        train(tiny(digits, stopped, "data.labels=30"))
    assert contents(stopped) == before


def test_what_does_not_alter_the_run_may_change(digits, originals, stopped, tmp_path):
    moved = shutil.copytree(digits, tmp_path / "moved")
    train(tiny(moved, stopped, "data={memory_gb: 0, workers: 1}", "train={log_every: 1, eval_every: 4}"))
    assert_same_run(stopped, originals / "finished")
    assert logged_steps(stopped) == [2, 4, 6, 7, 8, 9, 10]


def test_a_finished_run_is_left_untouched(digits, originals, capsys):
    run_dir = originals / "finished"
    before = contents(run_dir)
    assert train(tiny(digits, run_dir, OFTEN)) == RunFolder(run_dir).summary()
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(UserError, match="seed was 0 and is now 1"):
        train(tiny(digits, run_dir, "seed=1"))
    assert contents(run_dir) == before


def test_a_run_killed_after_its_last_checkpoint_is_finished_off(digits, originals, tmp_path):
    run_dir = shutil.copytree(originals / "finished", tmp_path / "run")
    for name in ("summary.json", "model.safetensors"):
        (run_dir / name).unlink()
    assert train(tiny(digits, run_dir))["top1"] == RunFolder(originals / "finished").summary()["top1"]
    assert_same_run(run_dir, originals / "finished")


def test_a_second_job_is_refused_and_a_killed_one_leaves_no_lock(digits, tmp_path):
    run_dir = tmp_path / "run"
    overrides = tiny(digits, run_dir, "train.steps=100000", "data={memory_gb: 0, workers: 1}")
    with forked(1, tmp_path / "log", overrides) as first:
        first.wait_until(lambda: logged_steps(run_dir))
        with pytest.raises(UserError, match="Another job is training"):
            train(overrides, stop_after=1)
    # The killed job's data worker is still alive for a moment, and must not hold the lock either.
    train(overrides, stop_after=1)
    assert checkpoints_in(run_dir) == ["step-000000001"]


def test_only_the_last_checkpoints_are_kept(digits, stopped):
    assert checkpoints_in(stopped) == ["step-000000004", "step-000000006"]
    train(tiny(digits, stopped, "train={checkpoint_every: 1, keep_checkpoints: 3}"))
    assert checkpoints_in(stopped) == ["step-000000008", "step-000000009", "step-000000010"]


DAMAGE = {
    "truncated": ("rank-00000.safetensors", lambda content: content[:-100]),
    "one bit": ("rank-00000.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
    "missing": ("rank-00000.safetensors", None),
    "empty index": ("index.json", lambda content: b""),
    "edited index": ("index.json", lambda content: content.replace(b'"step": 6', b'"step": 5')),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_is_named_and_the_one_before_is_used(digits, originals, stopped, capsys, damage):
    name, change = DAMAGE[damage]
    path = stopped / "checkpoints" / "step-000000006" / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    train(tiny(digits, stopped, OFTEN))
    output = capsys.readouterr().out
    assert "step-000000006 is damaged" in output and "Resuming after step 4" in output
    assert_same_run(stopped, originals / "finished")
    assert logged_steps(stopped) == [2, 4, 6, 8, 10]


def test_a_run_with_only_damaged_checkpoints_is_not_started_again(digits, stopped):
    for index in stopped.glob("checkpoints/*/index.json"):
        index.write_text("{}")
    with pytest.raises(UserError, match=r"Every checkpoint .* is damaged"):
        train(tiny(digits, stopped))
    assert logged_steps(stopped) == [2, 4, 6]


def test_a_newer_checkpoint_format_is_refused(digits, stopped):
    index = stopped / "checkpoints" / "step-000000006" / "index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match=r"format 99\. Upgrade"):
        train(tiny(digits, stopped))


def test_any_run_of_a_saved_tensor_can_be_read(tmp_path):
    tensor = torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    checkpoints = Checkpoints(tmp_path, Ranks())
    checkpoints.save(1, {"tensor": Piece(tensor)}, keep=1)
    assert torch.equal(checkpoints.newest().read("tensor", 5, 20), tensor.flatten()[5:25])


def test_tensors_are_written_whatever_their_layout(tmp_path):
    tensors = {
        str(dtype): (5 * torch.rand(3, 7)).to(dtype).T
        for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool)
    }
    tensors |= {"scalar": torch.tensor(2), "empty": torch.zeros(0, 3), "strided": torch.arange(9.0)[::2]}
    tensors["shared"] = tensors["strided"]
    write_tensors(tmp_path / "file", tensors)
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, atol=0, rtol=0)


def test_only_tensors_that_overlap_are_copied_for_writing(tmp_path):
    flat = torch.arange(12.0)
    tensors = {"last": flat[8:], "first": flat[:4], "second": flat[4:8], "across": flat[9:11]}
    with mock.patch("pivotalign_scale.runs.checkpoints.save_file", wraps=save_file) as saving:
        write_tensors(tmp_path / "file", tensors)
    given = saving.call_args.args[0]
    assert [name for name, one in tensors.items() if given[name].data_ptr() != one.data_ptr()] == ["across"]
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, atol=0, rtol=0)
