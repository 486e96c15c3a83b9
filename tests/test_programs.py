"""Compiled programs: kept on disk, never stale, safe from other users, and bounded in memory."""

import functools
import os
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import compilations
from numpy.testing import assert_allclose

import vebjax as vb
from vebjax.io import progress
from vebjax.numerics import program_keys, programs
from vebjax.numerics.arrays import divide
from vebjax.numerics.batching import in_parallel
from vebjax.numerics.program_store import ProgramStore
from vebjax.numerics.programs import Jitted
from vebjax.priors.spec import PriorSpec

POWER = 2.0


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """An empty cache, and an empty memory that leaves the other tests' programs alone."""
    monkeypatch.setenv("VEBJAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(programs, "_LOADED", type(programs._LOADED)())
    return ProgramStore.of_user()


@pytest.fixture
def lowerings(monkeypatch):
    """A list that gains an entry for each program traced."""
    events, lower = [], Jitted._lower
    monkeypatch.setattr(Jitted, "_lower", lambda *arguments: events.append(1) or lower(*arguments))
    return events


def compiles_anew(size=3):
    """Whether a program of the package compiles when it is not in memory. It must give the right answer anyway."""
    programs.unload_programs()
    with compilations() as compiled:
        assert_allclose(Jitted(divide)(np.full(size, 6.0), 2.0), np.full(size, 3.0))
    return bool(compiled)


def test_a_kept_program_is_neither_traced_nor_compiled(lowerings):
    assert [compiles_anew(), compiles_anew(), compiles_anew(4)] == [True, False, True]
    assert len(lowerings) == 2


def test_new_code_is_traced_again_and_other_settings_are_compiled_again(lowerings, monkeypatch):
    compiles_anew()
    monkeypatch.setattr(program_keys, "_SOURCE", "another release")
    monkeypatch.setattr(programs, "name_of", program_keys.name_of.__wrapped__)
    assert not compiles_anew() and len(lowerings) == 2
    with jax.enable_x64(True):
        assert compiles_anew()
    with jax.threefry_partitionable(False):
        assert compiles_anew()
    monkeypatch.setattr(jax, "__version__", "0.0.1")
    assert compiles_anew()
    monkeypatch.setattr(program_keys, "_processor", lambda: ["another"])
    assert compiles_anew()
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    assert compiles_anew()


def test_a_users_function_is_shared_only_while_it_computes_the_same():
    table = np.arange(5000.0)

    def run():
        with compilations() as compiled:
            return float(Jitted(lambda x: x @ table)(np.ones(5000))), bool(compiled)

    first, again = run(), run()
    table = np.where(table == 2500, 0, table)  # in the middle, which a printed array would leave out
    assert [first, again, run()] == [(12_497_500, True), (12_497_500, False), (12_495_000, True)]


def test_a_call_back_to_python_is_never_kept(store):
    for value in np.float32([1, 2]):
        assert Jitted(lambda x, value=value: jax.pure_callback(lambda _: value, x, x))(np.float32(0)) == value
    assert not store.folder.exists()


def name(prior, optimizer=None):
    return program_keys.name_of(divide, jax.tree.structure((PriorSpec.of(prior, optimizer=optimizer), None)))


def test_equal_optimisers_share_a_name_and_a_users_code_has_none():
    class Mine(vb.Normal):
        pass

    prior = vb.Normal(0.0, 1.0)
    for build in (optax.adam, optax.lbfgs, vb.newton, lambda rate: optax.sgd(optax.exponential_decay(rate, 10, 0.5))):
        assert None is not name(prior, build(0.1)) == name(prior, build(0.1)) != name(prior, build(0.2))
    assert name(prior, optax.adam(0.1)) != name(prior, optax.adamw(0.1))
    assert name(vb.Horseshoe(1.0)) != name(vb.Horseshoe(1.0, rule=vb.GaussLegendre(2)))
    assert name(prior, optax.adam(lambda step: 0.1)) is None
    assert name(vb.from_log_density(lambda b: -b * b)) is None
    assert program_keys.name_of(functools.partial(divide, Mine), jax.tree.structure(())) is None


def density(b):
    return -(jnp.abs(b) ** POWER)


def test_a_prior_made_again_sees_a_changed_variable(monkeypatch):
    at_two = Jitted(lambda prior: prior.raw_log_density(jnp.asarray(2.0)))
    assert at_two(vb.from_log_density(density)) == -4
    with compilations() as compiled:
        assert at_two(vb.from_log_density(density)) == -4 and not compiled
    monkeypatch.setitem(globals(), "POWER", 3.0)
    assert at_two(vb.from_log_density(density)) == -8


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-9], lambda old: old[:-9] + bytes(9)])
def test_damaged_files_are_replaced(store, damage):
    compiles_anew()
    for path in store.folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [compiles_anew(), compiles_anew()] == [True, False]


def test_a_file_under_anothers_name_or_that_the_runtime_refuses_is_a_miss(store):
    store.write("a", b"content")
    (store.folder / "a.program").rename(store.folder / "b.program")
    assert store.read("b") is None
    compiles_anew()
    for path in list(store.folder.iterdir()):
        store.write(path.stem, b"sealed, but no program")
    assert compiles_anew()


def test_nothing_that_another_user_could_write_is_loaded(store, monkeypatch):
    store.write("key", b"content")
    path = store.folder / "key.program"
    for place, open_mode, private_mode in ((store.folder, 0o770, 0o700), (path, 0o602, 0o600)):
        place.chmod(open_mode)
        assert store.read("key") is None
        place.chmod(private_mode)
        assert store.read("key") == b"content"
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert store.read("key") is None
    assert ProgramStore.of_user().folder != store.folder


def test_a_cache_that_cannot_be_written_or_is_off_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # permissions do not bind the superuser
    monkeypatch.setenv("VEBJAX_CACHE_DIR", str(tmp_path / "file"))
    assert compiles_anew() and compiles_anew()
    monkeypatch.setenv("VEBJAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("VEBJAX_CACHE_MB", "0")
    assert compiles_anew() and os.listdir(tmp_path) == ["file"]
    monkeypatch.setenv("VEBJAX_CACHE_MB", "lots")
    with pytest.raises(ValueError, match="VEBJAX_CACHE_MB must be a number"):
        compiles_anew()


def test_the_least_lately_used_files_go_first(store):
    store = store._replace(limit=3500)
    for age, key in enumerate("abc"):
        store.write(key, bytes(1000))
        os.utime(store.folder / f"{key}.program", (age, age))
    (store.folder / "notes.txt").write_bytes(bytes(9000))
    store.read("a")
    store.write("d", bytes(1000))
    assert sorted(path.stem for path in store.folder.iterdir()) == ["a", "c", "d", "notes"]


def test_programs_in_memory_are_bounded_and_threads_compile_each_once(monkeypatch):
    monkeypatch.setattr(programs, "MOST_LOADED", 2)
    monkeypatch.setenv("VEBJAX_CACHE_MB", "0")
    client = jax.devices()[0].client
    before = len(client.live_executables())
    for size in range(1, 7):
        with compilations() as compiled:
            in_parallel(lambda _, size=size: Jitted(divide)(np.ones(size), 2.0), range(4), threads=4)
        assert len(compiled) == 1
    assert len(client.live_executables()) <= before + 2


@pytest.mark.parametrize("has_bar", [False, True])
def test_a_long_compilation_is_announced_unless_progress_is_off(has_bar, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_NOTICE_DELAY", 0.01)

    def output(shown):
        def slow(x):
            time.sleep(0.1)
            for thread in threading.enumerate():
                if isinstance(thread, threading.Timer) and thread.interval == 0.01:
                    thread.join()
            return x

        with progress.notices(shown), progress.progress_bar(shown and has_bar, desc="job"):
            Jitted(slow)(1.0)
        return capsys.readouterr().err

    assert output(False) == output(None) == ""
    frames = output(True).split("\r")
    assert any("compiling" in frame and ("job" in frame) == has_bar for frame in frames)
    assert not frames[-2].strip()  # it is erased


LATER_PROCESS = """
import sys, jax, numpy as np, vebjax as vb
events, before = [], dict(jax.config.values)
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **details: events.append((event, details)))
random, p = np.random.default_rng(0), int(sys.argv[1])
X = random.standard_normal((100, 30))
y = X[:, 0] + random.standard_normal(100)
fits = vb.fit(X[:, :p], y), vb.fit_normal_means(y[:p], 1.0, vb.ScaleMixture)  # the second calls LAPACK
[fit.summary() for fit in fits]
assert before.items() <= jax.config.values.items()
print(sum("trace" in event and "vebjax" in str(details) for event, details in events), *(fit.coef[0] for fit in fits))
"""


@pytest.mark.thorough
def test_a_later_process_traces_nothing_and_jaxs_own_cache_does_no_harm(tmp_path):
    def run(folder, p):
        jaxs_own = {"JAX_COMPILATION_CACHE_DIR": f"{tmp_path}/jax", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        environment = os.environ | jaxs_own | {"VEBJAX_CACHE_DIR": f"{tmp_path}/{folder}"}
        return subprocess.check_output([sys.executable, "-c", LATER_PROCESS, str(p)], env=environment).split()

    (traced, *values), _ = run("a", 30), run("b", 30)
    assert int(traced) > 0 and run("b", 30) == [b"0", *values]
    assert run("b", 29)[0] == b"0"
