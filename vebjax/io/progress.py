import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(shown: bool | None, items: Iterable | None = None, **options: Any) -> tqdm:
    """A bar that appears once a job has lasted a while. By default it is shown on a terminal or in a notebook."""
    if shown is None:
        shown = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(items, disable=not shown, delay=2, leave=False, **options)  # type: ignore[arg-type]
