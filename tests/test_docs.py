"""The examples in the manual run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples(page, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = {"cwd": tmp_path, "env": {**os.environ, "PATH": path, "MPLBACKEND": "Agg"}, "check": True}
    subprocess.run([sys.executable, "-c", "\n".join(blocks(page, "python"))], **settings)
    for commands in blocks(page, "sh"):
        subprocess.run(["sh", "-ec", commands], **settings)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def test_the_first_fit_prints_what_the_readme_shows():
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "first_fit.py"], text=True)
    assert blocks(ROOT / "README.md", "text")[0] in printed and "AUC: 0.9" in printed
