"""Hand chains to the compiled kernel: in which precision, padded how far, and how many to a pass."""

import functools
import math
from typing import Any

import jax
import numpy as np

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.methods.gibbs.kernel import Span, run_chain
from vebjax.methods.gibbs.state import SamplerDesign
from vebjax.methods.gibbs.sweep import sweeps_a_pass
from vebjax.model.design import in_whole_blocks
from vebjax.model.operators import Neighbours
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import as_inputs
from vebjax.numerics.batching import run_batch
from vebjax.numerics.devices import CORES, all_devices, for_sweeps, host, on_cpu
from vebjax.numerics.padding import with_zeros
from vebjax.numerics.precision import current_dtype, precision
from vebjax.posterior.base import seeds

# Single precision doubles the speed, and serves where all of these hold.
_FEW_COLUMNS = 200  # up to which time goes elsewhere, and a design may be too ill-conditioned for it
_DECADES = 8  # of squared lengths and of σ², within which nothing overflows
_LEAST_NOISE = 1e-3  # σ² over y's variance, above which rounding does not show in the residuals
_LARGEST_SQUARE = 1e5  # of a z-score, up to which a tilt's logarithm is right to 0.01

_BRIEF_COLUMNS, _BRIEF_PROBLEMS = 64, 4  # up to which a run is short beside its compilation
_MOST_SHARING = 8  # chains to a pass; by then reading the design is a small part of the work
_DIRECTIONS = 2**16  # the purpose of the seed that all chains share, apart from those of the chains


class Dispatcher:
    """Runs the kernel on one design. `factor` is that of the collapsed move, if it is to be made."""

    def __init__(self, problem: Regression, factor: np.ndarray | None, hyper: Hyperprior, seed: int) -> None:
        design = problem.design
        self._is_brief = design.p <= _BRIEF_COLUMNS and len(problem) <= _BRIEF_PROBLEMS
        self.design, self.factor, self.hyper = design, factor, hyper
        self.columns, self.seed = in_whole_blocks(design.p), seeds(seed, [0], _DIRECTIONS)[0]
        self._on_device = functools.cache(self._placed)
        decades = np.abs(np.log10(design.diagonal[design.diagonal > 0]))
        can_round = design.p > _FEW_COLUMNS and factor is None and np.all(decades < _DECADES)
        self._usual = "float32" if can_round else current_dtype()

    @property
    def sweeps(self) -> int:
        """Of each block, in one iteration."""
        return sweeps_a_pass(self._on_device(self._usual).operator, self.hyper.spec.prior)

    @property
    def share_stride(self) -> float:
        """How much further than other coordinates the non-zero share steps, until warm-up has tuned that."""
        return self.sweeps**0.25

    def identity(self) -> tuple:
        """What the draws depend on, beside the chains' own targets and starts."""
        return (
            self.design.diagonal,
            self.hyper,
            self.hyper.spec.prior.name,
            self.hyper.spec.fixed,
            self.sweeps,
            self._usual,
        )

    def precisions(self, problem: Regression, sigma2: np.ndarray) -> np.ndarray:
        """The name of the type for each problem, whose chains have at least that σ²."""
        if self._usual == current_dtype():
            return np.full(len(problem), self._usual)
        largest_square = np.max(np.abs(problem.xty) * self.design.inverse_norms, axis=1) ** 2 / sigma2
        is_noisy = (sigma2 * problem.n > _LEAST_NOISE * problem.yty) & (largest_square < _LARGEST_SQUARE)
        return np.where(is_noisy & (np.abs(np.log10(sigma2)) < _DECADES), self._usual, current_dtype())

    def _placed(self, dtype: str) -> SamplerDesign:
        design, neighbours = self.design, self.design.neighbours
        if neighbours is not None:
            index = with_zeros(np.array(neighbours.index), self.columns)
            index[:, design.p :] = np.arange(design.p, self.columns)
            neighbours = Neighbours(*as_inputs(index, with_zeros(np.asarray(neighbours.cross), self.columns)))
        factor = None if self.factor is None else as_inputs(with_zeros(self.factor, self.columns))[0]
        operator, (size,) = design.blocked(np.dtype(dtype).type), as_inputs(np.int32(design.p))
        with precision(dtype):
            return jax.device_put(SamplerDesign(size, operator, neighbours, factor), host())

    def run(self, dtype: str, span: Span, target: Any, position: Any) -> tuple[Any, Any]:
        """Arguments are (problems, chains, ...), as are the new `Position` and the `Snapshot` of the span's draws."""
        design, leading, p = self._on_device(dtype), position.sigma2.shape, self.design.p
        response = target.response._replace(xty=with_zeros(target.response.xty, self.columns))
        own = target._replace(response=response), position._replace(beta=with_zeros(position.beta, self.columns))
        count = math.prod(leading)
        calls = (count // (together := _sharing(count)), together) if design.operator.SHARES_PASSES else (count,)
        own = jax.tree.map(lambda x: x.reshape(*calls, *x.shape[2:]), own)
        shared = design, self.hyper, self.seed, span
        with precision(dtype):
            # A CPU takes one pass's chains a call, which also balances the cores' loads.
            position, draws = run_batch(run_chain, shared, own, sweeps=True, singly=True, brief=self._is_brief)
        draws = jax.tree.map(lambda x: np.moveaxis(x[:, : int(span.draws)], 1, len(calls)), draws)
        position, draws = jax.tree.map(lambda x: x.reshape(*leading, *x.shape[len(calls) :]), (position, draws))
        return position._replace(beta=position.beta[..., :p]), draws._replace(beta=draws.beta[..., :p])


def _sharing(chains: int) -> int:
    """How many chains share each pass: as many as leave every core or device a pass of its own."""
    with for_sweeps(chains):
        if not on_cpu():
            return 1  # an accelerator takes all chains through each block at once anyway
        workers = len(all_devices()) if len(all_devices()) > 1 else CORES
    return math.gcd(chains // workers, _MOST_SHARING) if chains % workers == 0 else 1
