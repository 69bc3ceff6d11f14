"""The package works when installed, far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.runs import ROOT, TINY

pytestmark = pytest.mark.slow
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a commit of the working tree would hold."""
    copy = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for arguments in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot"]:
        call("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments, cwd=copy)
    return copy


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_installed_package_prepares_trains_and_reports(repository, tmp_path, route):
    requirement = f"git+{repository.as_uri()}"
    if route == "wheel":
        call(*PIP, "wheel", "--no-deps", repository, cwd=tmp_path)
        requirement = next(tmp_path.glob("*.whl"))
    home = tmp_path / "venv"
    venv.create(home)
    python, pivotalign = home / "bin" / "python", home / "bin" / "pivotalign"
    call(*PIP, "--python", python, "install", "--no-deps", requirement, cwd=tmp_path)
    # Borrow the dependencies, as torch takes gigabytes. The checkout's own .pth file is not read from there.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    where = call(python, "-c", "from pivotalign_scale.config.recipes import RECIPES; print(RECIPES)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(home)
    call(pivotalign, "prepare", "digits", cwd=tmp_path)
    call(pivotalign, "train", "--config", "digits", *TINY, cwd=tmp_path)
    assert json.loads((tmp_path / "runs/digits/summary.json").read_text())["eval_images"] > 300
    if route == "wheel":
        call(pivotalign, "report", "runs/digits", "--class", "3", cwd=tmp_path)
        assert "What each pivot stands for" in (tmp_path / "runs/digits/report.html").read_text()
