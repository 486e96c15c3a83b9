"""What a saved fit keeps of a family that is not built in."""

import dataclasses

from vebjax.laws.mixture import Mixture
from vebjax.numerics.pytrees import STATIC, pytree
from vebjax.priors.custom import Named


@pytree
class Unsaved(Named):
    """A user's own family, of which a file keeps the parameters but not the code. `function` holds its name."""

    null: bool = dataclasses.field(metadata=STATIC)

    @property
    def name(self) -> str:
        return str(self.function)

    @property
    def has_null(self) -> bool:
        return self.null

    @property
    def has_code(self) -> bool:
        return False

    def law(self) -> Mixture:
        raise ValueError(
            f"this needs the code of the prior {self.name}, which a file cannot hold: use vb.load(path, prior=...)"
        )
