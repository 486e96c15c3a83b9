import os
from pathlib import Path

import jax
import pytest

os.environ.setdefault("MPLBACKEND", "agg")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the simulations and the exhaustive tables")
    parser.addoption("--data", default=Path(__file__).parents[2] / "shared" / "data", help="the folder of public data")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        items[:] = [item for item in items if not {"slow", "thorough"} & {mark.name for mark in item.iter_markers()}]


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def as_accelerator(monkeypatch):
    """Take an accelerator's code paths, on whatever device there is."""
    monkeypatch.setattr("vebjax.numerics.devices.platform", lambda: "gpu")
    monkeypatch.setattr("vebjax.numerics.batching.platform", lambda: "gpu")
    monkeypatch.setattr("vebjax.numerics.batching.accelerator_bytes", lambda: 2**30)
    monkeypatch.setattr("vebjax.numerics.batching._SWEEP_LANES", 8)
    monkeypatch.setattr("vebjax.numerics.devices._SWEEPS_A_CORE", 0)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def data(request):
    folder = Path(request.config.getoption("--data"))
    if not folder.is_dir():
        pytest.skip("the public data are not here")
    return folder


@pytest.fixture(scope="module", autouse=True)
def _release_compiled_code():
    """Hundreds of compiled programs would exhaust the memory maps of one process."""
    yield
    jax.clear_caches()
