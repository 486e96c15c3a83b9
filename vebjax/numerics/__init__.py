"""Numerical building blocks that know nothing of priors or regression."""
