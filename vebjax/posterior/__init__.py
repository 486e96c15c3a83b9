"""Posteriors of a batch of problems, and their summaries."""
