"""Plans a spec, or an earlier job's code, for this machine, and hands it to the cluster."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress

from launcher.aws.account import Account
from launcher.aws.errors import NotSetUp, translated
from launcher.aws.objects import Objects
from launcher.backends.local.cluster import Disturbance, LocalCluster, Machine
from launcher.backends.local.engines.choice import choose_engine, needs_aws, provide_image
from launcher.backends.local.hardware import THREADS_VARIABLE, gpus_per_host, threads_for
from launcher.backends.local.job import LocalJob
from launcher.contract.record import Code, JobRecord
from launcher.contract.storage import path_of, replacing
from launcher.errors import LaunchError
from launcher.home import home
from launcher.jobs.backend import OnLine
from launcher.plan.build import make_plan
from launcher.plan.locations import Locations
from launcher.plan.model import Context, Plan
from launcher.plan.names import job_name
from launcher.spec.load import respec
from launcher.spec.model import JobSpec

logger = logging.getLogger(__name__)


class Runner:
    """A spec whose engine, image and GPUs are settled, ready to run any number of times."""

    def __init__(
        self, spec: JobSpec, code: Code, account: Account, *, engine: str, exact_image: bool, ran_in: str | None
    ) -> None:
        self._account = account.for_spec(spec)
        self.spec = spec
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
        LocalCluster(plan, machine, self._account, on_line, disturbance).run()
        return LocalJob(plan.name)

    def _region(self) -> str:
        """Asking boto3 would cost a third of a second, and fail where no account is set up."""
        account = self._account
        named = account.given_region or account.spec_region or os.environ.get("AWS_DEFAULT_REGION")
        if not named and needs_aws(self.spec.to_dict()):
            with suppress(NotSetUp):
                return account.region
        return named or "us-east-1"


def earlier_image(record: JobRecord, spec: JobSpec) -> str | None:
    """The image that a job ran in, unless the spec now asks for another."""
    return record.image if spec.to_dict()["image"] == record.spec["image"] else None


def provide_bundle(record: JobRecord, account: Account) -> None:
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
