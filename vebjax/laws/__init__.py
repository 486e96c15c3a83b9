"""Probability laws on the line and their tilts. Priors and posterior marginals are both made of these."""
