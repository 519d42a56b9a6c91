"""What a host keeps for the next job of its warm pool: download and compile caches, and installed requirements."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from launcher.contract.pip_variables import read_by_pip
from launcher.runtime.supervisor.host import Host

POOL_VARIABLE = "SAGEMAKER_MANAGED_WARMPOOL_CACHE_DIRECTORY"
_KEPT_INSTALLATIONS = 3
_WHOLE = ".whole"
_OWN_FILES = re.compile(r"(^|[\s=])\./", re.MULTILINE)
_EDITABLE = re.compile(r"^(-e|--editable)", re.MULTILINE)


def _folder() -> Path | None:
    folder = os.environ.get(POOL_VARIABLE)
    return Path(folder, "launch") if folder and os.access(folder, os.W_OK) else None


def _image_facts() -> list[str]:
    """An image's tag can move, so its name proves nothing."""
    packages = sorted(each.name for path in sys.path[1:] for each in Path(path).glob("*.dist-info"))
    return [sys.executable, sys.version, *packages]


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def _requirements_of(wheel: Path) -> list[str]:
    """Only these count of the job's own project, so that a change to its code installs nothing again."""
    from importlib import metadata

    return [line for each in metadata.distributions(path=[str(wheel)]) for line in (each.name, *(each.requires or ()))]


def cache_variables(host: Host) -> dict[str, str]:
    if not (folder := _folder()):
        return {}
    variables = {
        # It holds the wheels that pip has compiled, which fit only the torch that they were compiled against.
        "PIP_CACHE_DIR": folder / "pip" / _digest(_image_facts()),
        "TORCHINDUCTOR_CACHE_DIR": folder / "inductor",
        "TRITON_CACHE_DIR": folder / "triton",
    }
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))

    def is_provided(name: str) -> bool:
        return "XDG_CACHE_HOME" in host.settings.env_names or (not host.shares_machine and os.path.isdir(usual / name))

    # Weights that were baked into the image, or that `env` points to, must still be found.
    if not is_provided("torch/hub"):
        variables["TORCH_HOME"] = folder / "torch"
    if "HF_HOME" not in os.environ and not is_provided("huggingface"):
        variables["HF_HOME"] = folder / "huggingface"
        # `datasets` does not see a change in an imported function, and would give the next job the old code's samples.
        variables["HF_DATASETS_CACHE"] = usual / "huggingface/datasets"
        variables["HF_TOKEN_PATH"] = usual / "huggingface/token"
    return {name: str(path) for name, path in variables.items()}


@dataclass(frozen=True)
class Installation:
    """The pool's folder for exactly these requirements on this image."""

    folder: Path

    @classmethod
    def find(cls, host: Host, environment: dict[str, str], project: Path | None = None) -> Installation | None:
        """None without a pool, and where the job's own folders matter: to an editable install, and as an input."""
        code, source = host.record.code, host.layout.code
        if not (pool := _folder()):
            return None
        listed = (source / code.requirements_file).read_text("utf-8") if code.requirements_file else ""
        text = "\n".join([*code.requirements, listed])
        variables = dict(sorted(read_by_pip(environment, text).items()))
        variables.pop("PIP_CACHE_DIR", None)
        values = variables.values()
        if _EDITABLE.search(text) or any(str(host.layout.input) in value for value in values):
            return None
        # A variable may name a file of the source too, as PIP_CONSTRAINT=constraints.txt does.
        paths = [source / word.removeprefix("file://") for value in values for word in value.split()]
        names_own = _OWN_FILES.search(text) or any(
            os.path.exists(each) and each.is_relative_to(source) for each in paths
        )
        facts = [
            text,
            code.sha256 if names_own else None,
            [(wheel, hashlib.sha256((source / wheel).read_bytes()).hexdigest()) for wheel in code.wheels],
            project and code.project and [code.project.extras, *_requirements_of(project)],
            variables,
            host.settings.codeartifact,
            _image_facts(),  # pip leaves out what the image has
        ]
        return cls(pool / "packages" / _digest(facts))

    @property
    def is_whole(self) -> bool:
        return (self.folder / _WHOLE).exists()

    def clear(self) -> None:
        """Of what a job left that was stopped while it installed. The least recently used others go too."""
        others = sorted(self.folder.parent.glob(f"*/{_WHOLE}"), key=lambda mark: -mark.stat().st_mtime)
        kept = {mark.parent for mark in others[: _KEPT_INSTALLATIONS - 1]}
        for folder in set(self.folder.parent.glob("*")) - kept:
            (folder / _WHOLE).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)

    def mark_whole(self) -> None:
        (self.folder / _WHOLE).touch()
