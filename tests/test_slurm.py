"""launch/train.sbatch on a real two-node SLURM, which .ci/with-slurm starts in a network of its own."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from pivotalign_scale.run_folder import RunFolder
from tests import runs
from tests.runs import ROOT, assert_same_run, forked, logged_steps, tiny, wait_until

pytestmark = pytest.mark.slow


class Cluster:
    def __init__(self, member, conf):
        self.enter, self.conf = ["nsenter", f"--net=/proc/{member}/ns/net"], conf

    def __call__(self, *command):
        return runs.run([*self.enter, *command], timeout=60, SLURM_CONF=self.conf)

    def submit(self, folder, *arguments):
        options = ["--parsable", "--nodes", 2, "--chdir", folder, "--output", folder / "log"]
        return self("sbatch", *options, ROOT / "launch/train.sbatch", *arguments).strip()

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self("scontrol", "show", "job", job))[1]

    def wait_for(self, job, state):
        wait_until(lambda: self.field(job, "JobState") in (state, "COMPLETED", "FAILED", "CANCELLED"), 240, pause=0.5)
        assert self.field(job, "JobState") == state

    def restart(self, job):
        """A requeued job would wait for two minutes."""
        self.wait_for(job, "PENDING")
        # A node refuses a job that restarts within the second in which it was stopped.
        self("scontrol", "update", f"JobId={job}", "StartTime=now+3")
        wait_until(lambda: self.field(job, "JobState") == "RUNNING", 30, pause=0.5)


@pytest.fixture(scope="module")
def slurm():
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip"))):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs root, slurm-wlm, munge and iproute2")
    command = [ROOT / ".ci/with-slurm", "sh", "-c", 'echo "$SLURM_CONF"; cat']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        conf = process.stdout.readline().strip()
        assert conf, "SLURM did not start"
        members = psutil.Process(process.pid).children(recursive=True)
        yield Cluster(next(member.pid for member in members if member.name() == "slurmctld"), conf)
        for log in Path(conf).parent.glob("*.log"):
            print(log.name, log.read_text()[-3000:])  # pytest shows it after a failure.
    assert not os.access(conf, os.F_OK)


def test_a_job_survives_its_time_limit_and_a_pre_emption(slurm, digits, tmp_path):
    def settings(name):
        return tiny(digits, tmp_path / name, "train={steps: 400, log_every: 1}", "data={memory_gb: 0, workers: 1}")

    def wait_for_new_steps():
        before = max(logged_steps(tmp_path / "run"), default=0)
        wait_until(lambda: max(logged_steps(tmp_path / "run"), default=0) > before + 3, 240)

    job = slurm.submit(tmp_path, ROOT / "configs/digits.yaml", *settings("run"))
    wait_for_new_steps()
    slurm("scancel", "--batch", "--signal=USR1", job)  # What --signal=B:USR1@300 sends.
    slurm.restart(job)
    wait_for_new_steps()
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    slurm.restart(job)
    slurm.wait_for(job, "COMPLETED")

    log = (tmp_path / "log").read_text()
    stops = re.findall(r"Saved and stopped after step ([\d,]+)", log)
    assert len(stops) == 2 and re.findall(r"Resuming after step ([\d,]+)", log) == stops, log[-3000:]
    assert slurm.field(job, "Restarts") == "2" and RunFolder(tmp_path / "run").summary()["world_size"] == 2
    forked(2, tmp_path / "unbroken.log", settings("unbroken")).finish()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert logged_steps(tmp_path / "run") == list(range(1, 401))
    assert not list(tmp_path.glob(".pivotalign-stop*"))


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, digits, tmp_path):
    job = slurm.submit(tmp_path, "digits", *tiny(digits, tmp_path / "run", "train.steps=100000"))
    wait_until(lambda: logged_steps(tmp_path / "run"), 240)
    slurm("scancel", job)
    wait_until(lambda: not slurm("squeue", "--noheader"), pause=0.5)
    assert (slurm.field(job, "JobState"), slurm.field(job, "Restarts")) == ("CANCELLED", "0")
    assert list(tmp_path.glob("run/checkpoints/step-*")), (tmp_path / "log").read_text()[-3000:]


def test_check_runs_on_both_nodes(slurm, digits, tmp_path):
    job = slurm.submit(tmp_path, "--check", "digits", *tiny(digits, tmp_path / "run", "train.backend=fsdp2"))
    slurm.wait_for(job, "COMPLETED")
    log = (tmp_path / "log").read_text()
    assert "2 x cpu, fsdp2" in log and "resume: exact" in log and "Projected" in log
