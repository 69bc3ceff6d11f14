"""A data worker that never wakes from its fork."""

import os
import time

import psutil
import pytest
import torch

from pivotalign_scale.errors import UserError
from pivotalign_scale.loading import forking
from pivotalign_scale.loading.workers import in_workers


@pytest.fixture
def stuck(monkeypatch):
    """Call it with the numbers of the forks that are to hang. It returns the list of the children's ids."""
    monkeypatch.setattr(forking, "SECONDS_TO_WAKE", (1, 1))
    real, children = os.fork, []

    def arrange(*numbers):
        def fork():
            child = real()
            if child == 0 and len(children) in numbers:
                time.sleep(60)
                os._exit(1)
            children.append(child)
            return child

        monkeypatch.setattr(os, "fork", fork)
        return children

    return arrange


def test_it_is_replaced_and_no_job_is_lost(stuck):
    children = stuck(1)
    assert list(in_workers(str, iter(range(6)), 2, torch.device("cpu"))) == list("012345")
    assert len(children) == 3 and not any(map(psutil.pid_exists, children))


def test_the_job_ends_if_none_wakes(stuck):
    children = stuck(0, 1)
    with pytest.raises(UserError, match="did not start"):
        list(in_workers(str, range(6), 1, torch.device("cpu")))
    assert len(children) == 2 and not any(map(psutil.pid_exists, children))
