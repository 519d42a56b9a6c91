"""Sends a spec to SageMaker: check, plan, upload what is new, and create the job."""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from launcher.aws.account import Account
from launcher.aws.objects import Objects
from launcher.backends.sagemaker.history import remember
from launcher.backends.sagemaker.job import SageMakerJob
from launcher.backends.sagemaker.ownership import Claim
from launcher.backends.sagemaker.preflight import check_before_submit
from launcher.backends.sagemaker.prices import cached_prices, hourly_prices
from launcher.backends.sagemaker.submission import create_job
from launcher.backends.sagemaker.uploads import LocalInput, OnProgress, upload_bundle
from launcher.contract.record import Code
from launcher.errors import UsageError
from launcher.packaging.bundle import Bundle
from launcher.plan.build import make_plan
from launcher.plan.choices import choices, clusters
from launcher.plan.locations import Locations
from launcher.plan.model import Context, Plan
from launcher.plan.names import job_name
from launcher.spec.model import JobSpec
from launcher.spec.substitute import resolve
from launcher.workflows.lookups import lookup_for
from launcher.workflows.prepare import prepare

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    """A job with everything looked up and nothing sent."""

    account: Account
    spec: JobSpec
    code: Code
    context: Context
    inputs: list[LocalInput]

    @classmethod
    def of(cls, account: Account, spec: JobSpec, code: Code, name: str, locations: Locations | None = None) -> Draft:
        account = account.for_spec(spec)
        spec = resolve(spec, lookup_for(account, local=False))
        role = account.role_arn(spec)
        locations = locations or Locations.in_bucket(account.bucket)
        inputs = {
            channel: LocalInput(channel, each.uri, locations)
            for channel, each in spec.inputs.items()
            if each.uri and each.is_local
        }
        types = {cluster.instance_type for cluster in clusters(spec)}
        if spec.resources.hourly_price:
            types.discard(spec.resources.instance_type)
        prices = cached_prices(account.region, types)
        if spec.resources.max_cost:
            # Only a budget is worth the wait for the price list, and it is worth asking again after a failure.
            prices = hourly_prices(account, types, refresh=prices.keys() != types)
            if not (prices or spec.resources.hourly_price):
                # The price look-up hides its failures. Missing credentials must not read as a fault of the spec.
                account.client("sts").get_caller_identity()
        uris = {channel: each.uri for channel, each in inputs.items()}
        context = Context(name, locations, account.region, role, input_uris=uris, hourly_prices=prices)
        return cls(account, spec, code, context, list(inputs.values()))

    @property
    def objects(self) -> Objects:
        return Objects(self.account, self.spec.aws.kms_key)

    def with_context(self, **changes: object) -> Draft:
        return replace(self, context=replace(self.context, **changes))  # type: ignore[arg-type]

    def plan(self) -> Plan:
        return make_plan(self.spec, self.code, self.context)

    def check(self, plan: Plan, *, sdk: bool = False) -> Claim:
        """Raises whatever can be known before an upload. Writes nothing."""
        if sdk:
            from launcher.workflows.estimator import check_for_sdk

            check_for_sdk(self.spec, plan)
        if not self.context.choice:
            for later in range(1, len(choices(self.spec))):
                self.with_context(choice=later).plan()
        claim = Claim(self.objects, plan.record)
        with ThreadPoolExecutor(1) as pool:
            ownership = pool.submit(claim.check)
            check_before_submit(self.account, self.spec)
            ownership.result()
        return claim

    def send(
        self, plan: Plan, bundle: Bundle, *, repeatable: bool, sdk: bool = False, on_upload: OnProgress | None = None
    ) -> SageMakerJob:
        """Checks the plan, uploads its code and any image, and starts it."""
        claim = self.check(plan, sdk=sdk)
        announce(plan)
        upload_bundle(self.objects, bundle, plan.record.bundle_uri, on_upload)
        if self.context.baked:
            from launcher.backends.sagemaker.images import push_image

            plan = self.with_context(image=push_image(self.account, self.spec, bundle)).plan()
        return self.start(plan, claim, repeatable=repeatable, sdk=sdk, on_upload=on_upload)

    def start(
        self,
        plan: Plan,
        claim: Claim,
        *,
        repeatable: bool = False,
        sdk: bool = False,
        on_upload: OnProgress | None = None,
    ) -> SageMakerJob:
        for each in self.inputs:
            each.upload(self.objects, on_upload)
        send = None
        if sdk:
            from launcher.workflows.estimator import submit_through_sdk

            send = partial(submit_through_sdk, self.account, self.spec, plan)
        job = create_job(self.objects, plan, claim, repeatable=repeatable, send=send)
        remember(job.name, self.account.region, self.account.profile)
        return job


def submit(
    spec: JobSpec,
    *,
    account: Account | None = None,
    build: bool = False,
    sdk: bool = False,
    idempotency_key: str | None = None,
    on_upload: OnProgress | None = None,
) -> SageMakerJob:
    """Starts the job on SageMaker, and returns without waiting for it. Thread-safe.

    With an `idempotency_key` it is safe to repeat: the same name and key give the same job.
    """
    bundle = prepare(spec, baked=build)
    draft = _draft(spec, bundle, account, build, idempotency_key)
    plan = draft.plan()
    if idempotency_key is not None and (job := _submitted_before(draft, plan)):
        return job
    return draft.send(plan, bundle, repeatable=idempotency_key is not None, sdk=sdk, on_upload=on_upload)


def dry_run(
    spec: JobSpec,
    *,
    account: Account | None = None,
    build: bool = False,
    sdk: bool = False,
    idempotency_key: str | None = None,
) -> tuple[Plan, Bundle]:
    """The plan that `submit` would send, after the same look-ups and checks. Builds, uploads and creates nothing."""
    bundle = prepare(spec, baked=build)
    draft = _draft(spec, bundle, account, build, idempotency_key)
    plan = draft.plan()
    for warning in plan.warnings:
        log.warning("%s", warning)
    draft.check(plan, sdk=sdk)
    return plan, bundle


def announce(plan: Plan) -> None:
    """Says what is about to be paid for."""
    for warning in plan.warnings:
        log.warning("%s", warning)
    resources, settings = plan.request["ResourceConfig"], plan.record.settings
    kind = resources.get("InstancePreferences", [resources])[0].get("InstanceType")
    facts = [f"{plan.hosts} x {kind}" + " on spot" * settings.spot]
    if plan.world_size:
        facts.append(f"world size {plan.world_size} ({plan.hosts} x {plan.processes_per_host})")
    if plan.cost.worst_case:
        facts.append(f"at most ${plan.cost.worst_case:,.2f}")
    log.info("%s: %s. Checkpoints go to %s", plan.name, ", ".join(facts), settings.checkpoints.uri)


def _draft(spec: JobSpec, bundle: Bundle, account: Account | None, build: bool, key: str | None) -> Draft:
    if key is not None and not key.strip():
        # An unset variable in CI would otherwise make every submit return one old job.
        raise UsageError("--idempotency-key is empty.")
    draft = Draft.of(account or Account(), spec, bundle.code, job_name(spec.name, key))
    return draft.with_context(baked=build or spec.image.needs_build)


def _submitted_before(draft: Draft, plan: Plan) -> SageMakerJob | None:
    job = SageMakerJob(draft.account, plan.name)
    if not job.exists():
        return None
    log.info("%s was submitted with this key before, so nothing new was started.", job.name)
    record = job._record()
    # A retried CI step may be checked out in another folder, which changes the spec's paths and nothing else.
    if record and (record.code.sha256, job.description.get("HyperParameters"), record.settings) != (
        plan.record.code.sha256,
        plan.request["HyperParameters"],
        plan.record.settings,
    ):
        log.warning("it has other code or settings than this spec has now. To run these, use another key.")
    remember(job.name, draft.account.region, draft.account.profile)
    return job
