"""The reproducible, content-addressed archive of a job's source and launch's runtime."""

import logging
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from launcher.contract.folders import Keep, Odd, Oddity, some_of
from launcher.contract.record import REQUIREMENTS_FILE, RUNTIME, Code, Project
from launcher.errors import SpecError
from launcher.packaging.archive import cached_at, is_cached, write_archive
from launcher.packaging.contents import File, digest, walk
from launcher.packaging.framework_metrics import framework_metrics
from launcher.packaging.ignore import IgnoreRules, is_worth_shipping
from launcher.packaging.own_output import not_own_output
from launcher.packaging.requirements import Requirements, gather_requirements
from launcher.packaging.scripts import ScriptFacts, read_scripts
from launcher.spec.code import CODE_KEYS
from launcher.spec.model import JobSpec
from launcher.spec.modules import find_module

log = logging.getLogger(__name__)

MAX_BYTES = 500_000_000
MAX_FILES = 100_000
# The folders of this package that a container needs.
CONTAINER_PACKAGES = {name: Path(__file__).parents[1] / name for name in ("contract", "runtime")}


@dataclass(frozen=True)
class Bundle:
    code: Code
    files: list[File]
    script: ScriptFacts

    @property
    def own_files(self) -> list[File]:
        """The user's, without launch's runtime."""
        return [file for file in self.files if not file.name.startswith("launcher/")]

    @property
    def requirement_lines(self) -> list[str]:
        listed = next((file.content for file in self.files if file.name == self.code.requirements_file), None) or b""
        return [*self.code.requirements, *listed.decode().splitlines()]

    def archive(self) -> Path:
        """Packs it, unless this machine already has it undamaged."""
        path = cached_at(self.code.sha256)
        if not is_cached(path, self.code.sha256):
            write_archive(path, self.files, self.code.sha256)
        return path


class _Contents:
    """The files that ship, by their names in the bundle."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self.files: dict[str, File] = {}
        self.odd: list[Oddity] = []
        self._is_not_output = not_own_output()
        self._add_folder(spec.source, "", IgnoreRules(spec.source).keeps, "source")

    def _add_folder(self, path: str, prefix: str, keep: Keep, key: str) -> None:
        for file in walk(path, prefix, lambda entry: keep(entry) and self._is_not_output(entry), self.odd):
            self._add(file, key)

    def _add(self, file: File, key: str) -> None:
        other = self.files.setdefault(file.name, file)
        if other.path != file.path:
            message = f"{file.path} and {other.path} would both ship as {file.name}. Rename one."
            raise SpecError([self._spec.problem(key, message)])
        if len(self.files) > MAX_FILES:
            message = f"holds more than {MAX_FILES:,} files. Pass data as an input, and list it in .launchignore."
            raise SpecError([self._spec.problem(key, message)])

    def ship(self, path: str, key: str = "requirements") -> str:
        """Adds a file or folder even if it is ignored. One from outside the source lands at the root."""
        if path == self._spec.source:
            return ""
        is_inside = Path(path).is_relative_to(self._spec.source)
        name = Path(path).relative_to(self._spec.source).as_posix() if is_inside else os.path.basename(path)
        if os.path.isdir(path):
            self._add_folder(path, f"{name}/", is_worth_shipping, key)
        elif os.path.isfile(path):
            self._add(File.at(path, name), key)
        else:
            raise SpecError([self._spec.problem(key, f"{path} is {Odd.SPECIAL.value}, which cannot ship.")])
        return name

    def add_runtime(self) -> None:
        for name in [name for name in self.files if name.startswith("launcher/")]:
            # A source folder that holds launch's own checkout is no clash.
            if not os.path.isdir(f"{self._spec.source}/launcher/runtime/supervisor"):
                message = f"{name} clashes with launch's runtime, which ships as launcher/. Rename that folder."
                raise SpecError([self._spec.problem("source", message)])
            del self.files[name]
        self.files["launcher/__init__.py"] = File.generated("launcher/__init__.py", "")
        for name, folder in CONTAINER_PACKAGES.items():
            for file in walk(str(folder), f"launcher/{name}/", is_worth_shipping):
                self.files[file.name] = file._replace(executable=False)


def pack(spec: JobSpec) -> Bundle:
    """Lists and hashes what ships. Nothing is archived until `Bundle.archive` is called."""
    contents = _Contents(spec)
    module = find_module(spec.source, spec.entrypoint) if spec.runs_module else None
    if module:
        entrypoint = contents.ship(f"{spec.source}/{module.name}", "entrypoint")
    else:
        entrypoint = spec.entrypoint if spec.runs_module else contents.ship(spec.entrypoint, "entrypoint")
    for path in spec.include:
        contents.ship(path, "include")
    requirements = gather_requirements(spec, contents.ship)
    if spec.uses_toolkit and (own := requirements.project):
        # The toolkit knows nothing of the job's record.
        requirements.lines += [f"./{own.folder}" + f"[{','.join(own.extras)}]" * bool(own.extras)]
    requirements_file = REQUIREMENTS_FILE if requirements.lines else None
    if requirements_file:
        contents.files[requirements_file] = File.generated(requirements_file, _as_text(requirements.lines))
    everything = [*requirements.listed, *requirements.lines, *(f"./{wheel}" for wheel in requirements.wheels)]
    if spec.uses_toolkit and (everything or "requirements.txt" in contents.files):
        # The toolkit installs from this one name and nothing else.
        contents.files["requirements.txt"] = File.generated("requirements.txt", _as_text(everything))
    _check_size(spec, list(contents.files.values()))
    if contents.odd:
        log.warning(
            "the bundle leaves out %s. List in .launchignore what the job does not need.",
            some_of(list(set(contents.odd))),
        )
    paths = {name: file.path for name, file in contents.files.items()}
    script = read_scripts(entrypoint, paths, module.root if module else None)
    contents.add_runtime()

    files = sorted(contents.files.values())
    revision, dirty = _git_state(spec.source)
    logged = script.metrics.found() if script.uses_runtime else []
    code = Code(
        sha256=digest(files),
        entrypoint=entrypoint,
        requirements=requirements.listed,
        requirements_file=requirements_file,
        wheels=requirements.wheels,
        logged_metrics=list(dict.fromkeys([*logged, *framework_metrics(spec.framework, script)])),
        git_revision=revision,
        git_dirty=dirty,
        runtime=RUNTIME,
        spec_file=spec.origins.file,
        set_keys=[key for key in CODE_KEYS if spec.origins.of((key,)).where == "--set"],
        module=spec.entrypoint if spec.runs_module else None,
        import_root=module.root if module else "",
        project=None if spec.uses_toolkit else _project(spec, requirements, paths),
        pythons=requirements.pythons,
    )
    return Bundle(code, files, script)


def _project(spec: JobSpec, requirements: Requirements, paths: dict[str, str]) -> Project | None:
    if requirements.project:
        return requirements.project
    if requirements.installs_source:
        return Project(optional=True, in_requirements=True)
    if "setup.py" not in paths:
        return None
    from launcher.packaging.projects import calls_a_build_tool

    if calls_a_build_tool(paths["setup.py"]):
        # The first release ran a script beside one without installing it, and such a job must still run.
        return Project(optional=not spec.runs_module, editable=spec.runs_module)
    return None


def _as_text(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _check_size(spec: JobSpec, files: list[File]) -> None:
    size = sum(file.size for file in files)
    if size > MAX_BYTES:
        largest = sorted(files, key=lambda file: -file.size)[:5]
        message = (
            f"the bundle would be {size / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:.0f} MB. The largest files: "
            + ", ".join(f"{file.name} ({file.size / 1e6:,.1f} MB)" for file in largest)
            + ". List them in .launchignore, and pass data as an input."
        )
        raise SpecError([spec.problem("source", message)])


def _git_state(source: str) -> tuple[str | None, bool]:
    """The commit, and whether the source differs from it. The hash, not this, identifies the code."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--", "."]
    try:
        lines = subprocess.run(command, cwd=source, capture_output=True, check=True).stdout.splitlines()
    except (OSError, subprocess.CalledProcessError):
        return None, False
    revision = lines[0].removeprefix(b"# branch.oid ").decode()
    return None if revision == "(initial)" else revision, any(not line.startswith(b"#") for line in lines)
