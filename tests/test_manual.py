"""The manual against the product.

The README and the guides are programs: a page's `python` blocks run in order, and each must print what the `text` block
after it shows. `python tests/test_manual.py [page ...]` runs them and rewrites their outputs and pictures.
"""

import ast
import contextlib
import functools
import inspect
import io
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import pytest
from matplotlib import pyplot as plt
from PIL import Image

import vebjax as vb

ROOT = Path(__file__).parents[1]
FIGURES = ROOT / "docs" / "figures"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PROGRAMS = [page for page in PAGES if page.parent.name == "guides" or page == ROOT / "README.md"]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))

FENCE = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(?:\n```text(?P<sampled> sampled)?\n(?P<shown>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
NUMBER = re.compile(r"(?<![\w.])(-?\d+(?:\.\d*)?(?:e[-+]\d+)?)(?!\w)")


class Tolerance(NamedTuple):
    """How far a number may be from the one shown: a share of it, plus so many units of its last decimal."""

    share: float
    digits: int


DETERMINISTIC = Tolerance(0.01, 1)
# For blocks marked `text sampled`. Rounding differs between processors, and can send a chain down another path.
SAMPLED = Tolerance(0.15, 6)


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def is_close(shown, printed, tolerance):
    digits, _, exponent = shown.partition("e")
    last_digit = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    slack = tolerance.digits * last_digit if "." in digits else 0
    return abs(float(printed) - float(shown)) <= tolerance.share * abs(float(shown)) + 1.001 * slack


def agrees(shown, printed, tolerance):
    """Whether the words are the same and the numbers close."""
    shown, printed = NUMBER.split(shown), NUMBER.split(printed)
    if [words.split() for words in shown[::2]] != [words.split() for words in printed[::2]]:
        return False
    return all(is_close(*pair, tolerance) for pair in zip(shown[1::2], printed[1::2], strict=True))


def run(page, folder):
    """Each example of a page with what it printed. Files that it writes go to `folder`."""
    text, namespace, results = page.read_text(), {"__name__": "__main__"}, []
    had_x64 = jax.config.jax_enable_x64
    try:
        for example in EXAMPLE.finditer(text):
            padding = "\n" * text.count("\n", 0, example.start("code"))  # so that a traceback shows the page's lines
            with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(padding + example["code"], str(page), "exec"), namespace)
            results.append((example, "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())))
    finally:
        jax.config.update("jax_enable_x64", had_x64)
        plt.close("all")
    return results


@pytest.mark.thorough
@pytest.mark.parametrize("page", PROGRAMS, ids=name_of)
def test_the_code_prints_and_draws_what_the_page_shows(page, tmp_path):
    for example, printed in run(page, tmp_path):
        shown, tolerance = example["shown"] or "", SAMPLED if example["sampled"] else DETERMINISTIC
        assert agrees(shown, printed, tolerance), f"{example['code']}\nprints\n{printed}\nbut the page shows\n{shown}"
    pictures = set(re.findall(r"!\[.*?\]\(.*?([\w-]+\.png)\)", page.read_text(), re.DOTALL))
    assert pictures == {path.name for path in tmp_path.glob("*.png")}


@pytest.mark.parametrize(
    ("printed", "is_accepted"),
    [
        ("tap:  s1 0.501 of 20, -3.0e-05", True),
        ("veb: s1 0.500 of 20, -3.0e-05", False),
        ("tap: s2 0.500 of 20, -3.0e-05", False),
        ("tap: s1 0.520 of 20, -3.0e-05", False),
        ("tap: s1 0.500 of 21, -3.0e-05", False),
        ("tap: s1 0.500 of 20, 3.0e-05", False),
        ("tap: s1 nan of 20, -3.0e-05", False),
        ("", False),
    ],
)
def test_outputs_may_differ_in_rounding_alone(printed, is_accepted):
    assert agrees("tap: s1 0.500 of 20, -3.0e-05", printed, DETERMINISTIC) == is_accepted


@pytest.mark.parametrize("page", PROGRAMS, ids=name_of)
def test_no_block_of_a_guide_escapes_being_run(page):
    text = page.read_text()
    assert any(example["shown"] for example in EXAMPLE.finditer(text))
    assert all(block.startswith("```sh\n") for block in FENCE.findall(EXAMPLE.sub("", text)))


def public_object(node):
    """What an expression such as `vb.simulate.study` stands for, or None if it does not start with `vb`."""
    first, *rest = ast.unparse(node).split(".")
    if first != "vb" or not all(name.isidentifier() for name in rest):
        return None
    return functools.reduce(getattr, rest, vb)


@pytest.mark.parametrize("page", [page for page in PAGES if "vb." in page.read_text()], ids=name_of)
def test_the_names_and_arguments_on_a_page_exist(page):
    """The reference pages hold fragments, which cannot run."""
    text = page.read_text()
    for name in re.findall(r"\bvb(?:\.[A-Za-z]\w*)+", text):
        public_object(ast.parse(name))
    for example in EXAMPLE.finditer(text):
        for node in ast.walk(ast.parse(example["code"])):
            if isinstance(node, ast.Call) and (function := public_object(node.func)):
                inspect.signature(function).bind_partial(*node.args, **{k.arg: None for k in node.keywords if k.arg})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(source):
    """The files that a page or a notebook points to, each with the heading asked for."""
    text = source.read_text()
    if source.suffix == ".ipynb":
        text = "\n".join("".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "markdown")
    targets = (link.partition("#") for link in re.findall(r"\]\(([^):\s]+)\)", FENCE.sub("", text)))
    return [((source.parent / path).resolve() if path else source, anchor) for path, _, anchor in targets]


def test_every_link_leads_somewhere_and_every_page_is_linked():
    reached = {ROOT / "README.md"}
    for source in PAGES + NOTEBOOKS:
        for target, anchor in links(source):
            assert target.exists(), f"{name_of(source)} links to {target}"
            assert not anchor or anchor in anchors(target), f"{name_of(source)} links to {target.name}#{anchor}"
            reached.add(target)
    assert not {*PAGES, *FIGURES.iterdir()} - reached


def rewrite(page):
    text = page.read_text()
    with tempfile.TemporaryDirectory() as folder:
        for example, printed in reversed(run(page, folder)):
            output = f"\n```text{example['sampled'] or ''}\n{printed}```\n" if printed else ""
            text = f"{text[: example.start()]}```python\n{example['code']}```\n{output}{text[example.end() :]}"
        for path in Path(folder).glob("*.png"):
            picture = Image.open(path).convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE)
            picture.save(FIGURES / path.name, optimize=True)
    page.write_text(text)


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:] or PROGRAMS):
        rewrite(page)
