"""Timing, memory and reporting for the benchmarks. Each prints a target beside the figure that it measured."""

import argparse
import multiprocessing
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent


def run_parts(description, *parts):
    """Run the parts named on the command line, by default all. Each is given the parsed options."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(named)}")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of public data")
    parser.add_argument("--figures", type=Path, default=HERE.parent / "docs" / "figures")
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--viprs-python", default="python", help="an interpreter that has viprs")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep peers' results and stored LD for a rerun")
    parser.add_argument("--adelie-python", default="python", help="an interpreter that has adelie")
    options = parser.parse_args()
    for name in options.parts or named:
        print(f"## {name}", flush=True)
        named[name](options)


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def warm(function, repeats=5):
    """The median time after a first call, and the result."""
    result = function()
    return np.median([timed(function)[0] for _ in range(repeats)]), result


def _with_peak(function, arguments):
    result = function(*arguments)
    status = Path("/proc/self/status").read_text()
    # getrusage will not do: its peak survives exec, and would be the parent's.
    peak = int(status.split("VmHWM:")[1].split()[0])
    return result, peak * 1024 / 1e9


def in_fresh_process(function, *arguments):
    """The result, and the peak memory in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, arguments).result()


def report(what, value, least=-np.inf, most=np.inf):
    target = " and ".join([f"≥ {least:g}"] * (least > -np.inf) + [f"≤ {most:g}"] * (most < np.inf))
    verdict = f"  (target {target}: {'met' if least <= value <= most else 'MISSED'})" if target else ""
    print(f"{what}: {value:.4g}{verdict}", flush=True)


def call_r(options, name, **arrays):
    """Call a function of peers.R on matrices. Returns the numbers that it gives back."""
    with tempfile.TemporaryDirectory() as folder:
        for key, array in arrays.items():
            matrix = np.atleast_1d(array).astype(float)
            header = [len(matrix), np.size(matrix) // len(matrix)]
            np.concatenate([header, np.ravel(matrix, order="F")]).tofile(Path(folder, f"{key}.in"))
        subprocess.run([options.rscript, HERE / "peers.R", name], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return np.fromfile(Path(folder, "result"))
