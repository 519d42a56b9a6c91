"""This machine as a back end."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from launcher.backends.local.job import LocalJob, local_names
from launcher.contract.record import Code, JobRecord
from launcher.contract.storage import path_of
from launcher.errors import LaunchError
from launcher.jobs.backend import Backend, Continuation
from launcher.jobs.code_history import code_versions
from launcher.jobs.job import TrainingJob
from launcher.jobs.logs import LogLine, readable
from launcher.jobs.status import Status
from launcher.plan.names import job_name, without_suffix

if TYPE_CHECKING:
    from launcher.backends.local.runner import Runner
    from launcher.packaging.bundle import Bundle
    from launcher.spec.model import JobSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalBackend(Backend[LocalJob]):
    name = "local"
    blocks = True

    engine: str = "auto"
    exact_image: bool = False

    def runner(self, spec: JobSpec, code: Code, ran_in: str | None = None) -> Runner:
        from launcher.backends.local.machine import choose_machine
        from launcher.backends.local.runner import Runner

        machine = choose_machine(spec, self.account.for_spec(spec), self.engine, exact_image=self.exact_image)
        return Runner(spec, code, machine, ran_in)

    def start(self, spec: JobSpec, bundle: Bundle, key: str | None = None) -> LocalJob:
        if key is not None and (job := self.pick_up(spec, key)):
            return job
        bundle.archive()
        runner = self.runner(spec, bundle.code)
        return runner.run(runner.plan(name=job_name(spec.name, key)), on_line=self._show)

    def pick_up(self, spec: JobSpec, key: str) -> LocalJob | None:
        """Waits for the run's newest job, and continues it if it was cut short."""
        from launcher.spec.load import respec

        run = job_name(spec.name, key)
        namesakes = (LocalJob(name) for name in local_names() if without_suffix(name) == without_suffix(run))
        if not (earlier := [job for job in namesakes if job.record.run == run]):
            return None
        job = max(earlier, key=lambda each: each.state().created)
        if job.record.code.sha256 not in {each.record.code.sha256 for each in earlier if each.name == run}:
            log.warning("%s has gone on as %s, with the code %s.", run, job.name, code_versions(job.record)[-1])
        before, after = job.describe(), job.wait()
        stopped_meanwhile = (before.status, after.status) == ("InProgress", "Stopped")
        if stopped_meanwhile or not job.was_cut_short():
            return job
        return self.resume(job, job.record, respec(job.record.spec), Continuation())

    def resume(self, job: LocalJob, record: JobRecord, spec: JobSpec, how: Continuation) -> LocalJob:
        """With the earlier job's engine, image and thread count."""
        from launcher.backends.local.branching import copy_checkpoint
        from launcher.backends.local.runner import earlier_image, provide_bundle

        state, store = job.state(), path_of(record.settings.checkpoints.uri or "")
        if how.bundle:
            how.bundle.archive()
        else:
            provide_bundle(record, self.account)
        if not store.is_dir():
            raise LaunchError(
                f"the checkpoints of {job.name} were in {store}, which is gone. `launch local` starts afresh."
            )
        if not (job.checkpoints() if job.framework else any(store.iterdir())):
            log.warning("%s stored no checkpoint, so the new job starts from the beginning.", job.name)
        ran_in = earlier_image(record, spec) if state.engine == "docker" and _is_here(record.image) else None
        runner = replace(self, engine=state.engine, exact_image=state.exact_image).runner(
            spec, how.code(record), ran_in
        )
        plan = runner.plan(parent=job, how=how)
        if how.checkpoint:
            copy_checkpoint(how.checkpoint, plan.record)
        return runner.run(plan, threads=state.threads, on_line=self._show)

    def newest_of_run(self, job: LocalJob) -> LocalJob:
        created = {job: job.state().created}
        for name in local_names():
            # A damaged job of another run must not hold this one up.
            with suppress(LaunchError, OSError):
                if (other := LocalJob(name)).record.run == job.record.run:
                    created[other] = other.state().created
        return max(created, key=created.__getitem__)

    def rerun(self, job: TrainingJob, record: JobRecord, spec: JobSpec) -> LocalJob:
        """Runs the code of a job of either back end from the beginning, as a run of its own."""
        from launcher.backends.local.runner import earlier_image, provide_bundle

        provide_bundle(record, self.account)
        threads = ran_in = None
        if job.backend == self.name:
            state = self.find(job.name).state()
            threads = state.threads
            # The Dockerfile may have changed since, like the rest of the working folder.
            alike = state.engine == "docker" and self.engine != "process" and state.exact_image == self.exact_image
            if spec.image.dockerfile and alike and _is_here(record.image):
                ran_in = earlier_image(record, spec)
        elif self.exact_image or spec.image.dockerfile:
            # A Dockerfile is not part of the bundle, so what it built is all that remains of it.
            ran_in = earlier_image(record, spec)
        runner = self.runner(spec, record.code, ran_in)
        return runner.run(runner.plan(), threads=threads, on_line=self._show)

    def find(self, name: str) -> LocalJob:
        return LocalJob(name)

    def list_jobs(self, *, contains: str = "", status: str | None = None) -> Iterator[Status]:
        jobs = []
        for name in (name for name in local_names() if contains in name):
            try:
                jobs.append(LocalJob(name).describe())
            except LaunchError as error:
                # Passed over, it would let an older job pass for the newest of its name.
                if without_suffix(name) == contains:
                    raise
                log.warning("%s", error)
        return (job for job in sorted(jobs, key=lambda job: -(job.created or 0)) if status in (None, job.status))

    def _show(self, line: LogLine) -> None:
        if self.on_line and (shown := readable(line)):
            self.on_line(shown)


def _is_here(image: str) -> bool:
    from launcher.packaging.docker import inspect_image

    return bool(shutil.which("docker") and inspect_image(image))
