"""(I + cXᵀX)⁻¹ for a number c ≥ 0: the covariance, up to a factor, under a Gaussian prior."""

from typing import NamedTuple

import jax.numpy as jnp

from vebjax.numerics.arrays import Array
from vebjax.numerics.pytrees import pytree


class Resolved(NamedTuple):
    """With M = (I + cXᵀX)⁻¹: M·Xᵀ(y − Xμ), the diagonals of M and of XᵀXM, and XᵀXμ."""

    solved: Array
    diagonal: Array
    gram_diagonal: Array
    product: Array


@pytree
class Spectrum:
    """XᵀX = U diag(values) Uᵀ, with at most min(n, p) vectors. It serves every c and every response."""

    vectors: Array
    values: Array
    squares: Array  # U², elementwise
    outside: Array  # 1 − Σₖ U²: the share of each coordinate that the vectors do not span

    @classmethod
    def of(cls, vectors: Array, values: Array) -> "Spectrum":
        squares = vectors * vectors
        outside = 1 - squares.sum(1)
        return cls(vectors, values, squares, outside * (outside > 100 * jnp.finfo(values.dtype).eps))

    def diagonals(self, c: Array) -> tuple[Array, Array]:
        """Of M = (I + cXᵀX)⁻¹ and of XᵀXM, in NumPy or in JAX as the spectrum is."""
        shares = 1 / (1 + c * self.values)
        both = shares.__array_namespace__().stack([shares, shares * self.values])
        inside, gram_diagonal = both @ self.squares.T
        return inside + self.outside, gram_diagonal

    def resolve(self, c: Array, xty: Array, mu: Array) -> Resolved:
        shares = 1 / (1 + c * self.values)
        along_y, along_mu = jnp.stack([xty, mu]) @ self.vectors
        pulled = self.values * along_mu
        solved, product = jnp.stack([shares * (along_y - pulled), pulled]) @ self.vectors.T
        return Resolved(solved, *self.diagonals(c), product)


@pytree
class Inverted:
    """The same by direct inversion, whose derivatives in X exist even where eigenvalues repeat."""

    X: Array

    def resolve(self, c: Array, xty: Array, mu: Array) -> Resolved:
        X, (n, p) = self.X, self.X.shape
        product = X.T @ (X @ mu)
        residual = xty - product
        if n < p:
            reduced = jnp.linalg.solve(jnp.eye(n, dtype=X.dtype) + c * X @ X.T, X)
            gram_diagonal = jnp.sum(X * reduced, axis=0)
            return Resolved(residual - c * X.T @ (reduced @ residual), 1 - c * gram_diagonal, gram_diagonal, product)
        gram = X.T @ X
        inverse = jnp.linalg.inv(jnp.eye(p, dtype=X.dtype) + c * gram)
        return Resolved(inverse @ residual, jnp.diagonal(inverse), jnp.sum(gram * inverse, axis=0), product)
