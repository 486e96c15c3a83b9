"""Containers, allocators and library versions that differ from the usual ones."""

import types
import zipfile

import numpy as np
import pytest

from vebjax.numerics import devices
from vebjax.simulate.bookkeeping import remembered


@pytest.mark.parametrize(
    ("listing", "file"),
    [
        ("0::/", "sys/fs/cgroup/memory.max"),
        ("0::/slurm/job/step", "sys/fs/cgroup/slurm/job/memory.max"),
        ("5:cpu:/\n4:memory:/docker/abc", "sys/fs/cgroup/memory/memory.limit_in_bytes"),
    ],
)
def test_a_containers_memory_limit_is_heeded(listing, file, tmp_path):
    for name, text in (("proc/self/cgroup", listing), ("sys/fs/cgroup/memory.max", "max"), (file, "1000000\n")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert devices.memory_limit(tmp_path) == 10**6


def test_an_allocator_without_statistics_gets_small_chunks(monkeypatch):
    monkeypatch.setattr(devices, "local_device", lambda: types.SimpleNamespace(memory_stats=lambda: None))
    assert devices.accelerator_bytes() == 2**32


def test_checkpoints_hold_their_columns_alone(tmp_path):
    remembered(tmp_path, "new", lambda: {"a": np.ones(2)})
    np.savez(tmp_path / "old.npz", a=np.ones(2))
    with zipfile.ZipFile(tmp_path / "old.npz", "a") as archive, archive.open("allow_pickle.npy", "w") as file:
        np.save(file, False)
    assert list(np.load(tmp_path / "new.npz")) == list(remembered(tmp_path, "old", pytest.fail)) == ["a"]
