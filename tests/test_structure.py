import ast
import re
import subprocess
import sys
from pathlib import Path

import vebjax as vb

PACKAGE = Path(vb.__file__).parent
LAYERS = [
    "numerics",
    "laws",
    "priors",
    "data",
    "methods",
    "theory",
    "posterior",
    "fitting",
    "storage",
    "plots",
    "sklearn",
    "simulate",
    "genetics",
    "cli",
]


def test_imports_point_one_way():
    """Imports inside functions are left out: `fit.plot` and `fit.save` use them to reach the layers above."""
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in [] if layer.startswith("__") else ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("vebjax."):
                assert LAYERS.index(node.module.split(".")[1]) <= LAYERS.index(layer), f"{path} imports {node.module}"


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    code = (
        "import sys, jax, vebjax; assert not {'pandas', 'numpyro', 'matplotlib', 'sklearn'} "
        "& set(sys.modules); assert not jax.config.jax_enable_x64"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_reference_names_everything_public():
    words = set(re.findall(r"\w+", (Path(__file__).parents[1] / "docs" / "api.md").read_text()))
    members = [
        name for kind in (vb.Fit, vb.SparseFit) for name in vars(kind) if name.islower() and not name.startswith("_")
    ]
    assert not {*vb.__all__, *vb.simulate.__all__, *vb.genetics.__all__, *members} - words
