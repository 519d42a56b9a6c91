"""Decides which files of a source folder stay behind."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from launcher.home import home

# Later files win, so .launchignore can take back with `!` what .gitignore leaves out.
_IGNORE_FILES = (".gitignore", ".launchignore")
_NEVER = re.compile(
    r"\.git|\.hg|\.svn|\.venv|\.env|\.env\..+|\.envrc|\.aws|\.ssh|\.netrc|\.DS_Store|__pycache__|.*\.py[co]|\.cache"
    r"|\.(mypy|pytest|ruff|import_linter)_cache|\.hypothesis|\.tox|\.nox|\.ipynb_checkpoints|node_modules|nohup\.out"
    r"|report\.html"
)
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


def is_worth_shipping(entry: os.DirEntry[str]) -> bool:
    """False for version control, caches, credentials and virtual environments of any name."""
    if _NEVER.fullmatch(entry.name):
        return False
    if not _is_folder(entry):
        return True
    return entry.path != str(home()) and not any(os.path.exists(f"{entry.path}/{mark}") for mark in _ENVIRONMENT_MARKS)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """The listing tells without a further call, but for a link, which may lead in a circle."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


class _Rules:
    """The patterns of one folder's ignore files."""

    def __init__(self, folder: str, files: Iterable[str], source: str) -> None:
        self._base = len(os.path.join(folder, ""))
        lines = [line for file in files for line in Path(file).read_text("utf-8-sig", "surrogateescape").splitlines()]
        # A pattern from above that covers the source folder itself would leave nothing to ship.
        way_down = f"{source}/"[self._base :] if Path(folder) in Path(source).parents else None
        patterns: list[Any] = []
        for line in lines:
            # Git passes over a malformed pattern, such as one that ends in a backslash.
            with suppress(ValueError):
                pattern = GitIgnoreSpec.from_lines([line])
                if not (way_down and pattern.match_file(way_down)):
                    patterns += pattern.patterns
        self._patterns = GitIgnoreSpec(patterns)

    def ignores(self, path: str) -> bool | None:
        """None where no pattern speaks of the path."""
        return self._patterns.check_file(path[self._base :]).include


class IgnoreRules:
    """Git's rules: those of the folders above in the same repository count, and the nearest one wins."""

    def __init__(self, source: str) -> None:
        self._source = source
        folders = [Path(source), *Path(source).parents]
        depth = next((index for index, folder in enumerate(folders) if (folder / ".git").exists()), 0)
        inherited: list[_Rules] = []
        for folder in reversed(folders[1 : depth + 1]):
            inherited = self._rules_in(str(folder)) + inherited
        self._by_folder = {source: self._rules_in(source) + inherited}

    def _rules_in(self, folder: str) -> list[_Rules]:
        files = [path for name in (".git/info/exclude", *_IGNORE_FILES) if os.path.isfile(path := f"{folder}/{name}")]
        return [_Rules(folder, files, self._source)] if files else []

    def _nearest_first(self, folder: str) -> list[_Rules]:
        if folder not in self._by_folder:
            self._by_folder[folder] = self._rules_in(folder) + self._nearest_first(os.path.dirname(folder))
        return self._by_folder[folder]

    def keeps(self, entry: os.DirEntry[str]) -> bool:
        if not is_worth_shipping(entry):
            return False
        for rules in self._nearest_first(os.path.dirname(entry.path)):
            ignored = rules.ignores(f"{entry.path}/" if _is_folder(entry) else entry.path)
            if ignored is not None:
                return not ignored
        return True
