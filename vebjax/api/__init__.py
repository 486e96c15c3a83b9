"""The fitting functions: each checks its input, and hands a problem to the one driver."""
