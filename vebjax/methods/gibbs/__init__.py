"""The exact sampler: `method` runs `chains`, which run the `kernel`."""
