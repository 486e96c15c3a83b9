"""Every batched program lowers for CUDA, with no GPU at hand, and none leaves the device."""

import ast
import functools
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import blocks_problem, normal_means, regression

import vebjax as vb
import vebjax.simulate  # before `lowered` looks for the modules that use `run_batch`
from vebjax.methods.registry import METHODS
from vebjax.numerics.batching import run_batch
from vebjax.priors.evaluation import draws_from, mean_density

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore::vebjax.VebjaxWarning")]
PACKAGE = Path(vb.__file__).parent


def host_calls(program, *arguments):
    """What a jitted function asks of the host once lowered for CUDA. `jax.export` itself raises at a callback."""
    text = jax.export.export(program, platforms=["cuda"])(*arguments).mlir_module()
    return re.findall(r"@\w*(?:callback|lapack|_cpu_)\w*\(|xla_cpu_\w+|_xla_compute_type", text)


def calls_of_run_batch():
    """As (file, first line, last line)."""
    return {
        (str(path), node.lineno, node.end_lineno)
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "run_batch"
    }


@pytest.fixture
def lowered(as_accelerator, monkeypatch):
    """Each batch is lowered and checked before it runs. Gives the (file, line) of each call of `run_batch` so far."""
    callers, checked = set(), set()

    def checking(function, shared, problems, *options, **keywords):
        caller = sys._getframe(1)
        callers.add((caller.f_code.co_filename, caller.f_lineno))
        if (program := (function, jax.tree.structure((shared, problems)))) not in checked:
            checked.add(program)
            lanes = len(jax.tree.leaves(problems)[0])  # an accelerator takes a whole chunk at once
            whole = jax.jit(functools.partial(run_batch, function, lanes=lanes))
            assert not host_calls(whole, shared, problems), function
        return run_batch(function, shared, problems, *options, **keywords)

    for name, module in list(sys.modules.items()):
        if name.startswith("vebjax.") and hasattr(module, "run_batch"):
            monkeypatch.setattr(module, "run_batch", checking)
    return callers


def use_everything():
    """Add to this whatever reaches a new call of `run_batch`."""
    X, Y, _ = regression(100, 12, rho=0.5, responses=2)
    for method in METHODS:
        fit = vb.fit(X, Y, vb.Normal if method.name == "langevin" else vb.SpikeSlab, method=method, max_sweeps=20)
        assert fit.stderr
        if method.name in ("veb", "tap", "gibbs"):
            assert fit.coef.shape == fit.lfsr.shape
        if method.name == "tap":
            fit.conf_int(), fit.coef_interval(), fit.sample(2), fit.interval(np.ones(12))
    vb.fit_normal_means(*normal_means(12)[:2], vb.StudentT)  # by quadrature
    twins = np.column_stack([X[:, 0] + 0.3 * X[:, -1], X[:, :-1]])
    vb.fit(twins, 300 * X[:, -1] + Y[:, 0], vb.ScaleMixture, method="mean_field")  # a grid that the effects outgrow
    z, blocks, _ = blocks_problem(2, 20, 10**5)
    vb.fit_summary(z, None, 10**5, blocks, vb.SpikeSlab, annotations=np.arange(len(z)) % 2, max_sweeps=20)
    vb.fit(*regression(20, 60)[:2], vb.SpikeSlab, method="gibbs", max_sweeps=20)  # sweeps on X, and the collapsed move
    vb.simulate.replicate(vb.SpikeSlab(0.5, 1.0), 100, 12, 2)
    mean_density(vb.Normal(0.0, 1.0), draws_from(vb.Normal(0.0, 1.0), (1, 3), 0)[0])
    vb.batch(jnp.sum)(X)


@pytest.mark.timeout(900)
def test_every_batched_program_stays_on_the_device(lowered):
    use_everything()
    calls = calls_of_run_batch()
    reached = {call for call in calls for file, line in lowered if file == call[0] and call[1] <= line <= call[2]}
    assert len(calls) > 5 and not calls - reached, "use_everything must reach these too"


@pytest.mark.parametrize("estimate", [vb.estimate_debiased, vb.estimate_mean_field, vb.estimate_tap])
def test_batched_gradients_stay_on_the_device(estimate, as_accelerator, x64):
    X, Y, _ = regression(100, 12, responses=2)
    gradient = jax.grad(lambda y: estimate(vb.SpikeSlab(0.5, 1.0), X, y, 1.0).prior.scale)
    assert not host_calls(jax.jit(jax.vmap(gradient)), Y.T)


def test_a_callback_and_a_cpus_kernel_are_caught(lowered):
    from jax.experimental.xla_metadata import set_xla_metadata

    with pytest.raises((ValueError, NotImplementedError), match="backend cpu|callback"):
        vb.batch(lambda x: jax.pure_callback(np.sin, x, x, vmap_method="sequential"))(np.ones(2))
    with pytest.raises(AssertionError, match="xla_cpu_small_call"):
        vb.batch(lambda x: set_xla_metadata(jnp.sin(x), xla_cpu_small_call="true"))(np.ones(2))
