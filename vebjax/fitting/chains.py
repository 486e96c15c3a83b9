"""The chains of one problem: warm-up, thinning, and the decision to stop."""

import dataclasses
from typing import Any

import jax
import numpy as np

from vebjax.data.regression import Regression
from vebjax.fitting.options import Options
from vebjax.methods.gibbs import Chain, Dice, Draw, Start
from vebjax.methods.hyperprior import Hyperprior
from vebjax.numerics.arrays import rows

# Warm-up: short stretches, each ended by a scoring step on θ, then longer ones that measure the proposal's shape.
_CLIMBS, _SETTLES = (4,) * 8, (16,) * 3
R_HAT, EFFECTIVE_SIZE = 1.05, 100
FIT_ERROR = 0.02  # Monte Carlo variance of the fitted values, as a share of their posterior variance
SHARE_ERROR = 0.15  # the largest Monte Carlo error in how often a coefficient is clearly away from zero


@dataclasses.dataclass
class Chains:
    problem: Regression
    hyper: Hyperprior
    start: Start
    options: Options
    segment: int  # iterations in one compiled call
    kept: int  # draws to keep from each chain, and the least number of iterations
    most: int  # iterations at which to give up

    def __post_init__(self) -> None:
        count, p = self.options.chains, self.problem.design.p
        self.random = np.random.default_rng((self.options.seed, self.problem.streams[0]))
        sigma2 = self.problem.yty / self.problem.n if self.problem.sigma2 is None else self.problem.sigma2
        self.walks = self.hyper.walks
        z = (
            self.start.z
            + self.walks * 0.3 * self.random.standard_normal((count, len(self.start.z))) * self._is_free_scale
        )
        self.state = Chain(np.zeros((count, p)), None, np.repeat(sigma2, count), self._clip(z))
        self.information = np.diag(1 / self.start.widths**2) * p
        self.warm_up = list(_CLIMBS + _SETTLES)
        self.pieces: list[Draw] = []
        self.thinning, self.iterations, self.next_check = 1, 0, self.kept
        self.r_hat, self.effective_size, self.converged, self.finished = np.nan, np.nan, False, False

    @property
    def _is_free_scale(self) -> Any:
        """Coordinates on which a step of order one is moderate, whatever the data."""
        return self.walks and self.hyper.search.where(lambda c: c.kind != "linear" or np.isfinite(c.high - c.low))

    def _clip(self, z: np.ndarray) -> np.ndarray:
        return np.clip(z, self.start.lower, self.start.upper)

    def request(self) -> tuple:
        """The arguments of `run_chain` for the next stretch, one row a chain."""
        count, size = self.options.chains, len(self.start.z)
        shape = count, self.segment
        steps = np.zeros((*shape, size))
        if self.walks:
            # Lengths vary, since the posterior of θ is wider in some places than in others.
            root = np.linalg.cholesky(np.linalg.inv(self.information)) * 2.4 / np.sqrt(size)
            steps = (
                self.random.standard_normal(steps.shape) @ root.T * np.exp(self.random.uniform(-1, 0.4, (*shape, 1)))
            )
        dice = Dice(
            self.random.chisquare(self.problem.n + 2 * self.hyper.noise_shape, shape),
            steps,
            -self.random.standard_exponential(shape),
            self.random.random(shape) < 0.5,
            self.random.integers(len(self.problem.design.neighbours.index), size=shape),
        )
        shared = jax.tree.map(
            lambda x: np.broadcast_to(x, (count, *np.shape(x))), (self.hyper, rows(self.problem.responses, 0))
        )
        length = self.warm_up[0] if self.warm_up else self.segment
        return (
            *shared,
            self.state,
            dice,
            self.random.integers(2**32, size=(count, 2), dtype=np.uint32),
            np.full(count, length),
        )

    def receive(self, state: Chain, draws: Draw, geometry: tuple[np.ndarray, np.ndarray]) -> None:
        self.state = state
        if self.warm_up:
            self._adapt(*geometry)
            return
        first = -self.iterations % self.thinning
        self.pieces.append(jax.tree.map(lambda x: x[:, first :: self.thinning].copy(), draws))
        self.iterations += self.segment
        if self.iterations >= 3 * self.kept * self.thinning:
            self.pieces, self.thinning = [jax.tree.map(lambda x: x[:, ::2], self._joined())], 2 * self.thinning
        if self.iterations >= min(self.next_check, self.most):
            self._assess()
            self.next_check, self.finished = 1.25 * self.iterations, self.converged or self.iterations >= self.most

    def _adapt(self, scores: np.ndarray, informations: np.ndarray) -> None:
        self.warm_up.pop(0)
        if not self.walks or not np.isfinite(informations).all():
            return
        if len(self.warm_up) >= len(_SETTLES):
            self.information = informations.mean(axis=0)
            steps = np.linalg.solve(informations, scores[..., None])[..., 0]
            steps /= np.maximum(np.abs(steps / self.start.widths).max(axis=1, keepdims=True), 1)
            self.state = self.state._replace(z=self._clip(self.state.z + steps))
        else:
            self.information = (self.information + informations.mean(axis=0)) / 2

    def _joined(self) -> Draw:
        self.pieces = [jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *self.pieces)]
        return self.pieces[0]

    def _window(self) -> Draw:
        """A run that had to be extended may have started badly, so its first fifth is left out."""
        draws = self._joined()
        length = draws.sigma2.shape[1]
        return jax.tree.map(lambda x: x[:, min(length // 5, max(length - self.kept, 0)) :], draws)

    def _assess(self) -> None:
        from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

        draws = self._window()
        # Mixture components can trade places without changing the law, so only scalar parameters are watched.
        scalars = self.hyper.search.where(lambda c: c.rank == 0) if self.walks else np.zeros(draws.z.shape[-1], bool)
        watched = np.dstack(
            [draws.z[..., scalars], np.log(draws.sigma2), np.sqrt(np.abs(draws.energy)), draws.residual_square]
        )
        watched = watched[..., np.ptp(watched, axis=(0, 1)) > 1e-6 * np.abs(watched).max(axis=(0, 1))].astype(float)
        self.r_hat, self.effective_size = 1.0, float(draws.sigma2.size)
        if watched.size:
            with np.errstate(divide="ignore", invalid="ignore"):
                self.r_hat, self.effective_size = (
                    split_gelman_rubin(watched).max(),
                    effective_sample_size(watched).min(),
                )
        self.converged = bool(
            self.r_hat <= R_HAT and self.effective_size >= EFFECTIVE_SIZE and self._chains_agree(draws)
        )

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
