import re
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from launcher.workflows.prepare import load, validate
from scripts.generate_docs import generated_pages
from tests.support.command import REPOSITORY
from tests.support.projects import write_files

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def test_the_generated_references_are_current():
    assert [path.name for path, text in generated_pages().items() if path.read_text() != text] == [], "run make docs"


def test_the_index_lists_every_page():
    index = REPOSITORY / "docs/README.md"
    listed = {index.parent / file for file in re.findall(r"\]\(([^)#]+)\)", index.read_text())}
    assert [page for page in PAGES if page.name != "README.md" and page not in listed] == []


def test_the_readmes_first_spec_is_a_valid_spot_job_for_a_trl_script(tmp_path):
    spec = re.search(r"```yaml\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL)[1]
    write_files(tmp_path, {"job.yaml": spec, "sft.py": "import trl\ntrl.SFTTrainer().train()", "data/a.jsonl": "{}"})
    validate(tmp_path / "job.yaml", ())
    for local in (False, True):
        loaded = load(tmp_path / "job.yaml", local=local)
        assert loaded.framework == "transformers" and loaded.spot


def test_a_guide_says_that_it_needs_a_clone_before_its_first_command_that_does():
    silent = []
    for page in (REPOSITORY / "docs/guides").rglob("*.md"):
        before, *after = re.split(r"(?:launch \w+|python) (?:job_specs|entrypoints)/", page.read_text())
        if after and not re.search(r"\ba\s+clone\b", before):
            silent.append(page.name)
    assert silent == []


def test_the_train_extra_installs_no_release_that_a_shipped_spec_rules_out():
    extras = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    bounds = {each.name: set(each.specifier) for each in map(Requirement, extras["train"])}
    for spec in (REPOSITORY / "job_specs").glob("*.yaml"):
        for needed in map(Requirement, yaml.safe_load(spec.read_text()).get("requirements", [])):
            assert set(needed.specifier) <= bounds[needed.name], spec.name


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
