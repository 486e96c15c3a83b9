"""Run as a script, this file is one process of the runs that it tests."""

import os
import socket
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from helpers import blocks_problem, regression
from numpy.testing import assert_allclose

import vebjax as vb
from vebjax.numerics.batching import run_batch
from vebjax.numerics.devices import agreed


def results(checkpoint=None):
    options = {"replications": 150, "measures": ["coef"], "chunk": 50, "checkpoint": checkpoint}
    table = vb.simulate.study(vb.Bernoulli(0.5), [(400, 20)], **options).replications
    z, blocks, _ = blocks_problem(5, 20, 10**5)
    fit = vb.fit_summary(z, None, 10**5, blocks, vb.Normal(0.0, 0.01), fixed=True, method="gibbs")
    return np.concatenate([table["prob"], table["coef_mse"], fit.coef])


@pytest.mark.thorough
@pytest.mark.parametrize(("processes", "devices"), [pytest.param(1, 3, marks=pytest.mark.slow), (2, 2)])
def test_studies_and_ld_chains_equal_the_serial_run(processes, devices, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    running = [
        subprocess.Popen([sys.executable, __file__, tmp_path, address, str(processes), str(rank)], env=environment)
        for rank in range(processes)
    ]
    try:
        assert [process.wait(240) for process in running] == [0] * processes
    finally:
        for process in running:
            process.kill()
    serial = results()
    for rank in range(processes):
        assert_allclose(np.load(tmp_path / f"{rank}.npy"), serial, rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize(
    ("method", "prior"),
    [
        ("mean_field", None),
        pytest.param("gibbs", None, marks=pytest.mark.slow),
        pytest.param("langevin", vb.Normal, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.filterwarnings("ignore::vebjax.ConvergenceWarning")
def test_an_accelerators_loops_give_the_answer_of_a_cpus(method, prior, request):
    """Runs are short, since a chain magnifies rounding errors."""
    X, Y, _ = regression(100, 12, rho=0.8, responses=3)
    expected = vb.fit(X, Y, prior, method=method, max_sweeps=20).coef
    request.getfixturevalue("as_accelerator")
    assert_allclose(vb.fit(X, Y, prior, method=method, max_sweeps=20).coef, expected, atol=1e-5)


def test_a_broadcast_row_reaches_every_problem(as_accelerator):
    shape = 8, 300
    x, row = np.random.default_rng(0).random(shape), np.linspace(0, 1, shape[1])
    assert_allclose(vb.batch(jax.numpy.dot)(x, np.broadcast_to(row, shape)), x @ row, rtol=1e-5)


def test_a_call_of_fixed_size_fits_an_accelerators_memory(as_accelerator, monkeypatch):
    monkeypatch.setattr("vebjax.numerics.batching._SWEEP_LANES", 4096)
    row_bytes = 2**20
    with mock.patch("vebjax.numerics.batching._in_chunks") as in_chunks:
        run_batch(abs, (), (np.ones(1),), row_bytes=row_bytes, singly=True)
    *_, size, _ = in_chunks.call_args.args
    assert size * row_bytes < 2**30


if __name__ == "__main__":
    folder, address, processes, rank = *sys.argv[1:3], *map(int, sys.argv[3:])
    if processes > 1:
        local = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, processes, rank, **local)
    assert jax.device_count() > 2 and agreed("cores", 8 + 8 * rank) == 8
    np.save(f"{folder}/{rank}.npy", results(f"{folder}/chunks"))
