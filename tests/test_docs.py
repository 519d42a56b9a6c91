import re

import pytest

from scripts.generate_docs import generated_pages
from tests.support.command import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def test_the_generated_references_are_current():
    assert [path.name for path, text in generated_pages().items() if path.read_text() != text] == [], "run make docs"


def test_every_path_that_the_architecture_names_exists():
    paths = [path.as_posix() for folder in ("launcher", "tests", "docs") for path in (REPOSITORY / folder).rglob("*")]
    page = (REPOSITORY / "docs/architecture.md").read_text().partition("CHECK_DATA")[0]
    named = re.findall(r"`([\w/]+)(/|\.py|\.md)`", page)
    names = {name + ending.rstrip("/") for name, ending in named} - {"launcher", "tests", "entrypoints"}
    assert len(names) > 50
    assert [name for name in names if not any(path.endswith(f"/{name}") for path in paths)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "x", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
