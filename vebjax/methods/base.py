from typing import NamedTuple


class Options(NamedTuple):
    """Choices that do not change the model."""

    sandwich: bool = False
    seed: int = 0
    chains: int = 4
    max_sweeps: int | None = None
    progress: bool | None = None  # None shows it on a terminal or in a notebook, once a run has lasted a while
