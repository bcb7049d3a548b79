import re
from pathlib import Path

import pytest
from matplotlib import pyplot

import kbfilter as kb

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(page):
        exec(example, names)
    pyplot.close("all")
    assert any(isinstance(value, kb.Posterior) for value in names.values())


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    methods = [name for kind in (kb.Posterior, kb.Embedding) for name in vars(kind) if not name.startswith("_")]
    assert [name for name in [*kb.__all__, *methods] if not re.search(rf"\b{name}\b", page)] == []
