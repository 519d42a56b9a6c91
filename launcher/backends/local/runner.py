"""Runs a spec, or an earlier job's code, on this machine."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from launcher.aws.account import Account
from launcher.aws.errors import NotSetUp, translated
from launcher.aws.objects import Objects
from launcher.backends.local.cluster import Disturbance, LocalCluster, Machine
from launcher.backends.local.engines.choice import choose_engine, needs_aws, provide_image
from launcher.backends.local.hardware import THREADS_VARIABLE, gpus_per_host, threads_for
from launcher.backends.local.job import LocalJob
from launcher.contract.record import Code, JobRecord
from launcher.contract.storage import path_of, replacing
from launcher.errors import LaunchError, SpecError, UsageError
from launcher.home import home
from launcher.jobs.job import Job
from launcher.jobs.logs import LogLine, readable
from launcher.packaging.docker import inspect_image
from launcher.plan.build import make_plan
from launcher.plan.locations import Locations
from launcher.plan.model import Context, Plan
from launcher.plan.names import job_name
from launcher.spec.load import respec
from launcher.spec.model import JobSpec
from launcher.spec.substitute import resolve
from launcher.workflows.lookups import lookup_for
from launcher.workflows.prepare import prepare

logger = logging.getLogger(__name__)

OnLine = Callable[[LogLine], None]

_PACKED_KEYS = ("entrypoint", "source", "include", "requirements", "supervisor")


def run_local(
    spec: JobSpec,
    *,
    engine: str = "auto",
    exact_image: bool = False,
    on_line: OnLine | None = None,
    account: Account | None = None,
    name: str | None = None,
) -> Job:
    """Runs the job here, and blocks until it has ended, well or badly. `on_line` is given its log as it comes."""
    runner = Runner(spec, packed(spec), engine=engine, exact_image=exact_image, account=account)
    return runner.run(runner.plan(name=name), on_line=for_people(on_line))


def resume_local(
    job: Job, overrides: Sequence[str] = (), *, on_line: OnLine | None = None, account: Account | None = None
) -> Job:
    """Continues a local job that has ended, as a new one: its code, engine, image, thread count and checkpoints."""
    assert isinstance(job, LocalJob)
    state, record = job._state(), job._record()
    if state.ended is None:
        raise UsageError(f"{job.name} is still running. `launch stop` it first.")
    spec = _respecified(record, overrides)
    _provide_bundle(record, account or Account())
    store = path_of(record.settings.checkpoints.uri or "")
    if not store.is_dir():
        raise LaunchError(
            f"the checkpoints of {job.name} were in {store}, which is gone. `launch local` starts afresh."
        )
    if not any(store.iterdir()):
        logger.warning("%s stored no checkpoint, so the new job starts from the beginning.", job.name)
    ran_in = (
        record.image if state.engine == "docker" and _same_image(spec, record) and inspect_image(record.image) else None
    )
    runner = Runner(
        spec, record.code, engine=state.engine, exact_image=state.exact_image, account=account, ran_in=ran_in
    )
    return runner.run(runner.plan(parent=record), threads=state.threads, on_line=for_people(on_line))


def rerun_local(
    job: Job,
    overrides: Sequence[str] = (),
    *,
    engine: str = "auto",
    exact_image: bool = False,
    on_line: OnLine | None = None,
    account: Account | None = None,
) -> Job:
    """Runs the code and spec of a job of either back end here, from the beginning, as a run of its own."""
    record = job._record()
    if record is None:
        raise UsageError(f"launch did not submit {job.name}, so its code and spec are not known.")
    account = getattr(job, "account", None) or account or Account()
    spec = _respecified(record, overrides)
    _provide_bundle(record, account)
    # A Dockerfile is not part of the bundle, so what it built is all that remains of it.
    keeps_image = not isinstance(job, LocalJob) and (exact_image or spec.image.dockerfile) and _same_image(spec, record)
    ran_in = record.image if keeps_image else None
    runner = Runner(spec, record.code, engine=engine, exact_image=exact_image, account=account, ran_in=ran_in)
    threads = job._state().threads if isinstance(job, LocalJob) else None
    return runner.run(runner.plan(), threads=threads, on_line=for_people(on_line))


def packed(spec: JobSpec) -> Code:
    bundle = prepare(spec)
    bundle.archive()
    return bundle.code


def for_people(on_line: OnLine | None) -> OnLine | None:
    def show(line: LogLine) -> None:
        if on_line and (shown := readable(line)):
            on_line(shown)

    return show if on_line else None


class Runner:
    """A spec whose engine, image and GPUs are settled, ready to run any number of times."""

    def __init__(
        self,
        spec: JobSpec,
        code: Code,
        *,
        engine: str,
        exact_image: bool,
        account: Account | None,
        ran_in: str | None = None,
    ) -> None:
        self._account = (account or Account()).for_spec(spec)
        self.spec = resolve(spec, lookup_for(self._account, local=True))
        self.choice = choose_engine(engine, exact_image=exact_image)
        self._code = code
        processes = spec.resources.processes_per_host
        self._gpus_per_host = gpus_per_host(
            self.choice.gpus, spec.resources.instance_count, processes if isinstance(processes, int) else None
        )
        self.image = provide_image(self.spec, self.choice, self._account, gpu=self._gpus_per_host > 0, ran_in=ran_in)

    def plan(self, overrides: Sequence[str] = (), *, name: str | None = None, parent: JobRecord | None = None) -> Plan:
        spec = respec(self.spec, overrides) if overrides else self.spec
        context = Context(
            name=name or job_name(spec.name),
            locations=Locations.in_folder(home()),
            region=self._region(),
            image=self.image,
            local_gpus=self._gpus_per_host,
            run=parent.run if parent else None,
            parent=parent.name if parent else None,
            checkpoint_uri=parent.settings.checkpoints.uri if parent else None,
        )
        return make_plan(spec, self._code, context)

    def run(
        self,
        plan: Plan,
        *,
        threads: int | None = None,
        on_line: OnLine | None = None,
        disturbance: Disturbance | None = None,
    ) -> LocalJob:
        """`on_line` is given every line untouched."""
        # The thread count changes the gradients, so the job keeps the one that it was given.
        in_spec = self.spec.env.get(THREADS_VARIABLE, "")
        threads = int(in_spec) if in_spec.isdecimal() else threads or threads_for(plan.world_size or 1)
        for warning in plan.warnings:
            logger.warning("%s", warning)
        gpus = f", {self._gpus_per_host} GPUs on each host" if self._gpus_per_host else ""
        logger.info(
            "%s: %s engine, %d x %d (hosts x processes), %d thread%s each%s",
            *(plan.name, self.choice.name, plan.hosts, plan.processes_per_host, threads, "s" * (threads != 1), gpus),
        )
        engine = self.choice.engine(plan, self._account)
        machine = Machine(engine, threads, self.choice.gpus, self._gpus_per_host, self.choice.exact_image)
        LocalCluster(plan, machine, s3=partial(_s3, self._account), on_line=on_line, disturbance=disturbance).run()
        return LocalJob(plan.name)

    def _region(self) -> str:
        """Asking boto3 would cost a third of a second, and fail where no account is set up."""
        account = self._account
        named = account._given_region or account._spec_region or os.environ.get("AWS_DEFAULT_REGION")
        if not named and needs_aws(self.spec.to_dict()):
            with suppress(NotSetUp):
                return account.region
        return named or "us-east-1"


@contextmanager
def _s3(account: Account) -> Iterator[Any]:
    with translated("s3:GetObject"):
        yield account.client("s3")


def _respecified(record: JobRecord, overrides: Sequence[str]) -> JobSpec:
    before, spec = respec(record.spec), respec(record.spec, overrides)
    message = "cannot change, because the code is that of the earlier job. Run the spec itself instead."
    if problems := [spec.problem(key, message) for key in _PACKED_KEYS if getattr(spec, key) != getattr(before, key)]:
        raise SpecError(problems)
    return spec


def _same_image(spec: JobSpec, record: JobRecord) -> bool:
    return spec.to_dict()["image"] == record.spec["image"]


def _provide_bundle(record: JobRecord, account: Account) -> None:
    path = path_of(Locations.in_folder(home()).bundle(record.code.sha256))
    if path.exists():
        path.touch()
        return
    if not record.bundle_uri.startswith("s3://"):
        raise LaunchError(
            f"the code of {record.name} was in {path}, which is gone. `launch local` runs the spec afresh."
        )
    with translated("s3:GetObject"), replacing(path) as unfinished, unfinished.open("wb") as file:
        shutil.copyfileobj(Objects(account).open(record.bundle_uri), file)
