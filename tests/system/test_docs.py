"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import coltile as ct
import tileplan
from coltile import errors

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code(page, language):
    return [text for skipped, found, text in BLOCK.findall(page.read_text()) if found == language and not skipped]


def commands(page):
    lines = "".join(code(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("coltile ")]


def run(arguments, folder):
    environment = os.environ | {"MPLBACKEND": "Agg", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def folder(tmp_path, flights_folder):
    shutil.copytree(flights_folder, tmp_path / "flights")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if code(page, "python")], ids=lambda page: page.name)
def test_python_blocks_run(page, folder):
    (folder / "page.py").write_text("\n".join(code(page, "python")))
    run(["page.py"], folder)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands_run(page, folder):
    for arguments in commands(page):
        run(["-m", "coltile", *arguments], folder)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert {page.name for page in PAGES[1:]} <= set(re.findall(r"\(docs/(\w+\.md)\)", PAGES[0].read_text()))


def test_the_reference_names_the_whole_surface():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "reference.md").read_text()))
    methods = {name for kind in (ct.Dataset, ct.ColumnStore, ct.Expr, ct.Matrix) for name in vars(kind)}
    public = {
        name for name in (*ct.__all__, *errors.__all__, *tileplan.__all__, *methods) if not name.startswith("_")
    }
    assert public - words == set()
