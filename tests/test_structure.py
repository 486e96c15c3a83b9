import ast
import dataclasses
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import vebjax as vb
from vebjax.priors.families import FAMILIES
from vebjax.results.schema import FITS, RECORDS

PACKAGE = Path(vb.__file__).parent
LAYERS = [
    *("numerics", "laws", "priors", "io", "model", "estimation", "theory", "posterior", "methods", "results", "api"),
    *("__init__", "sklearn", "simulate", "genetics", "cli", "__main__"),
]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    """Every module of the package that it imports, inside functions and for type checking too."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            found |= {
                name if (name := f"{node.module}.{alias.name}") in MODULES else node.module for alias in node.names
            }
    return found & set(MODULES)


def test_no_circle_of_imports():
    order = list(graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES}).static_order())
    assert sorted(order) == sorted(MODULES)


def test_imports_point_down_the_layers():
    def layer(module):
        return LAYERS.index([*module.split("."), "__init__"][1])

    assert not [(module, other) for module in MODULES for other in imports_of(module) if layer(other) > layer(module)]


def test_solvers_and_samplers_know_priors_only_by_what_they_declare():
    names = "|".join(["Grid", "Rescaled", *FAMILIES])
    for module, path in MODULES.items():
        if module.startswith(("vebjax.estimation", "vebjax.posterior", "vebjax.methods")):
            assert not re.search(rf'priors\.\w+ import .*\b({names})\b|"(null_weight|scale|weights)"', path.read_text())


def test_the_schema_of_saved_fits_lists_every_field():
    fits = [(getattr(vb, tag), fields) for tag, fields in FITS.items()]
    for kind, fields in [*RECORDS.values(), *fits]:
        actual = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
        assert sorted(actual) == sorted(fields.split()), kind
    assert set(FAMILIES) <= set(RECORDS)


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    code = (
        "import sys, jax, vebjax; assert not {'pandas', 'numpyro', 'matplotlib', 'sklearn'} "
        "& set(sys.modules); assert not jax.config.jax_enable_x64"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_reference_names_everything_public():
    words = set(re.findall(r"\w+", (Path(__file__).parents[1] / "docs" / "api.md").read_text()))
    members = [name for kind in (vb.Fit, vb.SparseFit) for name in dir(kind) if name.islower() and name[0] != "_"]
    assert not {*vb.__all__, *vb.simulate.__all__, *vb.genetics.__all__, *members} - words
