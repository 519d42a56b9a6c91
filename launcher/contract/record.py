"""The job record: all that the supervisor, `resume`, `why` and `compare` need to know about a job."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from launcher.contract.descent import BranchPoint, CodeChanges, CodeSpan, Descent
from launcher.contract.formats import lenient, too_new

FORMAT = 1
# Goes up with each release whose containers act on new settings. A resumed job runs its old bundle, which ignores them.
RUNTIME = 2
REQUIREMENTS_FILE = "launch-requirements.txt"


class RecordError(ValueError):
    """The record is damaged, or a later release wrote it."""


@dataclass(frozen=True)
class Project:
    """A Python project in the bundle, which each host builds and installs."""

    folder: str = "."
    extras: list[str] = field(default_factory=list)
    optional: bool = False  # the spec did not ask for it, and the script may well run without it
    in_requirements: bool = False  # a line such as `-e .` installs it, wherever requirements are installed
    editable: bool = True  # its src/ goes on the path. Not unasked, as a file there may hide an installed package


@dataclass(frozen=True)
class Code:
    """What a bundle holds. Paths are relative to its root."""

    sha256: str
    entrypoint: str
    requirements: list[str] = field(default_factory=list)
    requirements_file: str | None = None
    wheels: list[str] = field(default_factory=list)
    logged_metrics: list[str] = field(default_factory=list)
    git_revision: str | None = None
    git_dirty: bool = False
    runtime: int = 1  # the `RUNTIME` of the release that packed it
    spec_file: str = ""  # where its spec was, on the machine that packed it
    set_keys: list[str] = field(default_factory=list)  # the keys of the code that --set gave, and not that file
    module: str | None = None  # runs as `python -m` does. `entrypoint` is its file, or its name if that is not bundled
    import_root: str = ""  # the folder that holds the module's top package
    project: Project | None = None
    pythons: list[str] = field(default_factory=list)  # the minor versions that its project allows; empty for any

    @property
    def installs_anything(self) -> bool:
        return bool(self.requirements or self.requirements_file or self.wheels or self.project)

    @property
    def wheel_paths(self) -> list[str]:
        """Spelled as a requirements file would, since pip refuses one project from two different paths."""
        return [f"./{wheel}" for wheel in self.wheels]

    @property
    def python_range(self) -> str:
        first, last = self.pythons[0], self.pythons[-1]
        return first if first == last else f"{first} or later" if last == "3.39" else f"{first} to {last}"

    @property
    def needs_index(self) -> bool:
        return bool(self.requirements or self.requirements_file)


@dataclass(frozen=True)
class CheckpointSettings:
    """Where and how often a run saves. `uri` is s3://, or file:// in a local run, and ends in a slash."""

    uri: str | None = None
    sync: str = "managed"
    every_steps: int | None = None
    every_seconds: float | None = 300.0
    keep: int = 3
    auto: bool = False  # the job chooses the interval


@dataclass(frozen=True)
class Settings:
    """The part of the spec that acts inside the container, in plain units."""

    distribution: str = "ddp"
    processes_per_host: int | None = None  # None: one per GPU, or one without GPUs
    argument_style: str = "flags"
    hyperparameter_order: list[str] = field(default_factory=list)  # the values are the request's, so a tuner's count
    args: list[str] = field(default_factory=list)
    env_names: list[str] = field(default_factory=list)  # the variables that the spec sets
    secrets: dict[str, str] = field(default_factory=dict)  # variable -> "secret-id" or "secret-id#key"
    codeartifact: str | None = None  # the ARN of a repository that pip installs from
    scaling: dict[str, Any] = field(default_factory=dict)  # the keys that the spec sets under `scaling`
    checkpoints: CheckpointSettings = field(default_factory=CheckpointSettings)
    spot: bool = False
    stall_seconds: float | None = None
    volume_gb: int | None = None  # None for a type with a disk of its own
    region: str | None = None
    framework: str | None = None
    restarts: int = 0
    stall_auto: bool = False  # the job chooses `stall_seconds`
    notify: dict[str, str] = field(default_factory=dict)  # the keys that the spec sets under `notify`
    unpack: list[str] = field(default_factory=list)  # the inputs whose archives are unpacked
    compress_output: bool = True


@dataclass(frozen=True)
class CapacityChoice:
    """One request of the spec's fallback list."""

    instance_type: str
    wait: float | None  # the seconds that it may wait for capacity


@dataclass(frozen=True)
class JobRecord:
    """One job. `run` names the first job of its line of restarts, resumes and fallbacks."""

    name: str
    run: str
    code: Code
    settings: Settings = field(default_factory=Settings)
    spec: dict[str, Any] = field(default_factory=dict)
    bundle_uri: str = ""
    image: str = ""
    baked: bool = False
    inbox_uri: str = ""  # the object in S3 that `launch inspect` writes. A local job has `Layout.inbox`
    parent: str | None = None
    choice: int = 0  # which of `choices` this job is
    choices: list[CapacityChoice] = field(default_factory=list)  # release 0.1.0 stored none
    nonce: str = ""  # tells a local run from one of the same name, on another machine or after `launch clean`
    descent: Descent = field(default_factory=Descent)

    @property
    def is_isolated(self) -> bool:
        """Its containers reach no network, S3 included."""
        return bool(self.spec.get("aws", {}).get("network_isolation"))

    def for_job(self, name: str, checkpoints_uri: str | None = None) -> JobRecord:
        """The jobs of a tuner or a pipeline share one record, under a name that none has.

        One with a prefix keeps the record's run, which its checkpoints name and a retried step continues. Without one,
        only the job's name tells it from the others.
        """
        if not checkpoints_uri:
            return replace(self, name=name, run=self.run if name == self.name else name)
        checkpoints = replace(self.settings.checkpoints, uri=checkpoints_uri.rstrip("/") + "/")
        return replace(self, name=name, settings=replace(self.settings, checkpoints=checkpoints))

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> JobRecord:
        try:
            stored = json.loads(text)
            newer = stored["format"] > FORMAT
            if not newer:
                checkpoints = lenient(CheckpointSettings, stored["settings"]["checkpoints"])
                settings = lenient(Settings, {**stored["settings"], "checkpoints": checkpoints})
                choices = [lenient(CapacityChoice, each) for each in stored.get("choices", [])]
                project = stored["code"].get("project")
                code = lenient(Code, {**stored["code"], "project": project and lenient(Project, project)})
                stored["descent"] = _descent(stored.get("descent", {}))
                return lenient(cls, {**stored, "code": code, "settings": settings, "choices": choices})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise RecordError(f"the job record is damaged: {error!r}") from error
        raise RecordError(too_new("the job record", stored["format"], FORMAT))


def _descent(stored: dict[str, Any]) -> Descent:
    parts = {
        "earlier": [lenient(CodeSpan, each) for each in stored.get("earlier", [])],
        "branch": stored.get("branch") and lenient(BranchPoint, stored["branch"]),
        "changes": stored.get("changes") and lenient(CodeChanges, stored["changes"]),
    }
    return lenient(Descent, stored | parts)
