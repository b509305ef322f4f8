"""The limits of a container or a cluster's job."""

import os
import types

import proclimits
import pytest

from abreast.programs import _hardware, count_cores


@pytest.mark.parametrize(("quota", "cores"), [(None, 8), (2.0, 2), (2.5, 3), (0.1, 1), (16.0, 8)])
def test_threads_follow_the_cpu_quota(quota, cores, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: quota)
    assert count_cores() == cores


@pytest.mark.parametrize(("budget", "size"), [(None, 64), (types.SimpleNamespace(limit=4), 4)])
def test_plans_follow_the_memory_limit(budget, size, monkeypatch):
    monkeypatch.setattr(proclimits, "get_machine_memory_bytes", lambda: 64)
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: budget)
    assert _hardware._host_memory() == size
