"""Population quantities: the limit laws of arXiv 2601.16842, and the conditions on a prior of arXiv 1712.08964."""
