"""The chains of one problem: warm-up, thinning, and the decision to stop."""

import dataclasses

import jax
import numpy as np

from vebjax.data.regression import Regression
from vebjax.fitting.options import Options
from vebjax.methods.gibbs import Chain, Dice, Draw
from vebjax.methods.hyperprior import Hyperprior
from vebjax.numerics.arrays import rows

_CLIMBS, _WARM_UP = 24, 64  # iterations at the start that climb in θ, and that are thrown away
_PLAIN_SWEEPS = 0.1  # the share that leave θ alone, so that β keeps moving even where proposals fail
# (largest split R-hat, least effective size). At 40, Monte Carlo error adds 2.5% to the variance of θ's estimate.
FOR_FIT, FOR_THETA = (1.05, 100), (1.1, 40)
FIT_ERROR = 0.02  # Monte Carlo variance of the fitted values, as a share of their posterior variance
SHARE_ERROR = 0.15  # the largest Monte Carlo error in how often a coefficient is clearly away from zero


def _diagnose(draws: np.ndarray) -> tuple[float, float]:
    """The worst R-hat and effective size over the last axis of (chains, draws, quantities), constants aside."""
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

    varying = draws[..., np.ptp(draws, axis=(0, 1)) > 1e-6 * np.abs(draws).max(axis=(0, 1), initial=0)].astype(float)
    if not varying.size:
        return 1.0, draws.shape[0] * draws.shape[1]
    with np.errstate(divide="ignore", invalid="ignore"):
        return split_gelman_rubin(varying).max(), np.abs(effective_sample_size(varying)).min()


@dataclasses.dataclass
class Chains:
    problem: Regression
    hyper: Hyperprior
    z: np.ndarray
    options: Options
    segment: int  # iterations in one compiled call: a power of two
    kept: int  # draws to keep from each chain
    most: int  # iterations at which to give up

    def __post_init__(self) -> None:
        count, p = self.options.chains, self.problem.design.p
        self.random = np.random.default_rng((self.options.seed, self.problem.streams[0]))
        sigma2 = self.problem.yty / self.problem.n if self.problem.sigma2 is None else self.problem.sigma2
        self.state = Chain(np.zeros((count, p)), None, np.repeat(sigma2, count), np.tile(self.z, (count, 1)))
        self.constants = jax.tree.map(
            lambda x: np.broadcast_to(x, (count, *np.shape(x))), (self.hyper, rows(self.problem.responses, 0))
        )
        self.pieces: list[Draw] = []
        self.warm_up = max(_WARM_UP, self.segment)
        self.thinning, self.iterations, self.next_check = 2, 0, self.warm_up + 2 * self.kept
        self.r_hat, self.effective_size, self.converged, self.finished = np.nan, np.nan, False, False

    def request(self) -> tuple:
        """The arguments of `run_chain` for the next segment, one row a chain."""
        shape, random = (self.options.chains, self.segment), self.random
        size = len(self.z) if self.hyper.walks else 0
        climbs = np.broadcast_to(self.iterations + np.arange(self.segment) < _CLIMBS, shape)
        length = 1.7 / np.sqrt(max(size, 1)) * np.exp(random.uniform(-0.7, 0.3, shape))
        length *= ~climbs & (random.random(shape) > _PLAIN_SWEEPS)
        neighbours = self.problem.design.neighbours.index
        ranks = np.sum((neighbours != np.arange(neighbours.shape[1])).any(axis=1))
        dice = Dice(
            random.chisquare(self.problem.n + 2 * self.hyper.noise_shape, shape),
            random.standard_normal((*shape, size)) * length[..., None],
            length,
            -random.standard_exponential(shape),
            random.random(shape) < 0.5,
            random.integers(ranks, size=shape) if ranks else np.full(shape, -1),
            # A collapsed move costs about n²/1000 sweeps.
            ~climbs & (random.random(shape) < min(1000 / self.problem.n**2, 0.25)),
            climbs,
        )
        keys = random.integers(2**32, size=(shape[0], 2), dtype=np.uint32)
        return *self.constants, self.state, dice, keys, np.full(shape[0], min(self.thinning, self.segment))

    def receive(self, state: Chain, draws: Draw) -> None:
        self.state, self.iterations = state, self.iterations + self.segment
        if self.iterations <= self.warm_up or self.iterations % max(self.thinning, self.segment):
            return
        self.pieces.append(jax.tree.map(lambda x: x[:, : max(self.segment // self.thinning, 1)].copy(), draws))
        if self.iterations - self.warm_up >= 3 * self.kept * self.thinning:
            self.pieces, self.thinning = [jax.tree.map(lambda x: x[:, ::2], self._joined())], 2 * self.thinning
        if self.iterations >= min(self.next_check, max(self.most, self.warm_up + 16)):
            self._assess()
            self.next_check, self.finished = int(1.15 * self.iterations), self.converged or self.iterations >= self.most

    def _joined(self) -> Draw:
        self.pieces = [jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *self.pieces)]
        return self.pieces[0]

    def _window(self) -> Draw:
        """A run that had to be extended may have started badly, so its first fifth is left out."""
        draws = self._joined()
        length = draws.sigma2.shape[1]
        return jax.tree.map(lambda x: x[:, min(length // 5, max(length - self.kept, 0)) :], draws)

    def _assess(self) -> None:
        draws = self._window()
        # Mixture components can trade places without changing the law, so only scalar parameters are watched.
        scalars = (
            self.hyper.search.where(lambda c: c.rank == 0) if self.hyper.walks else np.zeros(draws.z.shape[-1], bool)
        )
        theta = _diagnose(draws.z[..., scalars])
        fit = _diagnose(np.dstack([np.log(draws.sigma2), np.sqrt(np.abs(draws.energy)), draws.residual_square]))
        self.r_hat, self.effective_size = max(theta[0], fit[0]), min(theta[1], fit[1])
        has_mixed = all(got[0] <= goal[0] and got[1] >= goal[1] for got, goal in ((theta, FOR_THETA), (fit, FOR_FIT)))
        self.converged = bool(has_mixed and self._chains_agree(draws))

    def _chains_agree(self, draws: Draw) -> bool:
        """Scalars can mix well while chains sit on different sets of columns."""
        design, count = self.problem.design, self.options.chains
        means = draws.beta.mean(axis=1, dtype=float)
        centre, deviations = means.mean(axis=0), means - means.mean(axis=0)
        products = design.times(np.vstack([deviations, centre]))
        between = np.sum(deviations * products[:-1]) / (count * (count - 1))
        spread = max(draws.energy.mean() - centre @ products[-1], draws.sigma2.mean())
        clear = (np.abs(draws.beta) > 3 * np.sqrt(draws.sigma2.mean()) * design.inverse_norms).mean(axis=1)
        clear = np.stack([np.bincount(design.twins, row) for row in clear * (design.diagonal > 0)])
        return between <= FIT_ERROR * spread and clear.std(axis=0, ddof=1).max() <= SHARE_ERROR * np.sqrt(count)

    def result(self, count: int) -> Draw:
        """`count` evenly spaced draws, the chains end to end."""
        draws = jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), self._window())
        return rows(draws, np.linspace(0, len(draws.sigma2) - 1, count).round().astype(int))
