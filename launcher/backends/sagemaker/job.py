"""A SageMaker training job, whether launch submitted it or not."""

from __future__ import annotations

import json
import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from launcher.aws.errors import AwsError, NoAccess, translated
from launcher.aws.objects import Objects
from launcher.contract.layout import RECORD_CHANNEL
from launcher.contract.record import JobRecord, RecordError
from launcher.errors import LaunchError, NoSuchJob
from launcher.jobs.job import Artifact, Job
from launcher.jobs.logs import LogLine
from launcher.jobs.status import Phase, Status

if TYPE_CHECKING:
    from launcher.aws.account import Account
    from launcher.contract.catalog import StoredCheckpoint

log = logging.getLogger(__name__)

_NAME = re.compile(r"[a-zA-Z0-9-]{1,63}")
_QUICKEST_POLL, _SLOWEST_POLL = 0.5, 10.0


class SageMakerJob(Job):
    _backend = "sagemaker"

    def __init__(self, account: Account, name: str) -> None:
        super().__init__(name)
        self.account = account
        self._objects = Objects(account)
        self._latest: dict[str, Any] | None = None
        self._attached_at = time.monotonic()
        self._poll_seconds = _QUICKEST_POLL

    @property
    def description(self) -> dict[str, Any]:
        """The latest DescribeTrainingJob, for the fields that do not change."""
        return self._latest or self._refresh()

    def exists(self) -> bool:
        try:
            self._refresh()
        except NoSuchJob:
            return False
        return True

    def channel_uri(self, name: str) -> str | None:
        sources = {each["ChannelName"]: each["DataSource"] for each in self.description.get("InputDataConfig", [])}
        return sources.get(name, {}).get("S3DataSource", {}).get("S3Uri")

    def fetch(self, folder: str | Path) -> list[Path]:
        if later := self._successor():
            return later.fetch(folder)
        with translated("s3:GetObject"):
            return super().fetch(folder)

    def stop(self) -> Status:
        # The name that `submit` printed must stop the bill, wherever the run has got to.
        later = self._successor()
        return later.stop() if later else super().stop()

    def _later_choices(self) -> dict[int, str]:
        """The job's name for each choice of the fallback list after this job's.

        Each follows from this job's name, so two clients that walk at once start one job between them.
        """
        record = self._record()
        if not (record and record.spec.get("resources", {}).get("fallback")):
            return {}
        from launcher.plan.choices import choices
        from launcher.plan.names import job_name
        from launcher.spec.load import respec

        spec = respec(record.spec)
        later = range(record.choice + 1, len(choices(spec)))
        return {choice: job_name(spec.name, f"{self.name} falls back to {choice}") for choice in later}

    def _successor(self) -> SageMakerJob | None:
        """The job that the run fell back to from this one."""
        if self._describe().status not in ("Stopped", "Failed"):
            return None
        names = {}
        # Stopping and fetching need no record, so one that cannot be read does not hold them up.
        with suppress(LaunchError):
            names = self._later_choices()
        for name in names.values():
            if (job := SageMakerJob(self.account, name)).exists():
                log.info("%s found no capacity, and the run went on as %s.", self.name, name)
                return job
        return None

    def _refresh(self) -> dict[str, Any]:
        absent = NoSuchJob(f"no job is named {self.name} in {self.account.region}. See `launch list`.")
        if not _NAME.fullmatch(self.name):
            raise absent
        try:
            with self._saying_how_to_reattach():
                self._latest = self.account.client("sagemaker").describe_training_job(TrainingJobName=self.name)
        except AwsError as error:
            # The model says ResourceNotFound, and the service ValidationException.
            if error.absent or error.code == "ValidationException":
                raise absent from None
            raise
        # A long watch slows down, as the rate limit is the whole account's.
        self._poll_seconds = min(max((time.monotonic() - self._attached_at) / 20, _QUICKEST_POLL), _SLOWEST_POLL)
        return self._latest

    @contextmanager
    def _saying_how_to_reattach(self) -> Iterator[None]:
        try:
            yield
        except NoAccess as error:
            if not self._latest or self._latest["TrainingJobStatus"] != "InProgress" or self.name in str(error):
                raise
            raise NoAccess(
                f"{error}\nThe job still runs. Reattach with `launch logs -f {self.name}` or `launch wait {self.name}`."
            ) from error

    def _describe(self) -> Status:
        return _status(self._refresh())

    def _priced(self, status: Status) -> Status:
        if not (status.billable_seconds and status.instance_type and status.instance_count):
            return status
        # The status names only the first group of a mixed cluster, whose price would pass for the whole bill.
        if len(self.description["ResourceConfig"].get("InstanceGroups", [])) > 1:
            return status
        from launcher.backends.sagemaker.prices import hourly_prices

        price = None
        with suppress(LaunchError):
            resources = record.spec["resources"] if (record := self._record()) else {}
            if resources.get("instance_type") == status.instance_type:
                price = resources.get("hourly_price")
        price = price or hourly_prices(self.account, [status.instance_type]).get(status.instance_type)
        # On spot, AWS shortens the billed time and keeps the on-demand rate.
        return replace(status, cost=price and price * status.instance_count * status.billable_seconds / 3600)

    def _sibling(self, name: str) -> Job:
        return SageMakerJob(self.account, name)

    def _foreign_settings(self) -> dict[str, Any]:
        status, hyperparameters = _status(self.description), {}
        for name, text in self.description.get("HyperParameters", {}).items():
            if not name.startswith("sagemaker_"):
                hyperparameters[name] = text
                with suppress(ValueError):
                    hyperparameters[name] = json.loads(text)
        return {
            "resources": {"instance_type": status.instance_type, "instance_count": status.instance_count},
            "spot": status.spot or None,
            "hyperparameters": hyperparameters,
            "image": self.description.get("AlgorithmSpecification", {}).get("TrainingImage"),
        }

    def _record(self) -> JobRecord | None:
        return self._stored_record

    @cached_property
    def _stored_record(self) -> JobRecord | None:
        uri = self.channel_uri(RECORD_CHANNEL)
        stored = uri and self._objects.read(uri)
        try:
            return JobRecord.from_json(stored.body) if stored else None
        except RecordError as error:
            raise LaunchError(f"{uri}: {error}") from None

    def _metric_regexes(self) -> dict[str, str]:
        if self.channel_uri(RECORD_CHANNEL):
            with suppress(AwsError):
                return super()._metric_regexes()
        definitions = self.description.get("AlgorithmSpecification", {}).get("MetricDefinitions", [])
        return {each["Name"]: each["Regex"] for each in definitions if _captures(each["Regex"])}

    def _log(self, *, follow: bool = False, since: float | None = None, host: str | None = None) -> Iterator[LogLine]:
        from launcher.backends.sagemaker.logs import LogReader

        self._refresh()
        reader = LogReader(self.account, self.name, since=since, host=host)
        with self._saying_how_to_reattach():
            yield from reader.follow(self._ended_at) if follow else reader.forwards()

    def _ended_at(self) -> float | None:
        status = self._describe()
        return (status.ended or status.created) if status.has_ended else None

    def _log_backwards(self, *, host: str | None = None) -> Iterator[LogLine]:
        from launcher.backends.sagemaker.logs import LogReader

        return LogReader(self.account, self.description["TrainingJobName"], host=host).backwards()

    def _checkpoints(self) -> list[StoredCheckpoint]:
        from launcher.backends.sagemaker.checkpoints import checkpoints_at

        uri = self.description.get("CheckpointConfig", {}).get("S3Uri")
        if not uri and (record := self._record()):
            uri = record.settings.checkpoints.uri
        return checkpoints_at(self.account, uri) if uri else []

    def _request_stop(self) -> None:
        try:
            self.account.client("sagemaker").stop_training_job(TrainingJobName=self.name)
        except AwsError:
            if self._describe().status == "InProgress":
                raise

    def _artifact_uri(self, kind: Artifact) -> str:
        root = self.description["OutputDataConfig"]["S3OutputPath"].rstrip("/")
        return f"{root}/{self.name}/output/{kind}.tar.gz"

    def _open_artifact(self, kind: Artifact) -> IO[bytes] | None:
        uri = self._artifact_uri(kind)
        if self.description["OutputDataConfig"].get("CompressionType") == "NONE":
            folder = uri.rpartition("/")[0]
            raise LaunchError(f"{self.name} stored plain files, not archives. Copy them with `aws s3 sync {folder} .`")
        try:
            return self._objects.open(uri)
        except AwsError as error:
            # To someone who may not list the bucket, S3 reports an absent object as denied.
            if error.absent or (error.denied and kind == "output" and self._objects.head(self._artifact_uri("model"))):
                return None
            raise


def list_jobs(
    account: Account, *, contains: str | None = None, status: str | None = None, limit: int | None = None
) -> Iterator[Status]:
    """Newest first, with what a summary holds: no instance type, metrics or cost."""
    if contains and not _NAME.fullmatch(contains):
        return iter(())
    filters = {"NameContains": contains, "StatusEquals": status}
    pages = (
        account.client("sagemaker")
        .get_paginator("list_training_jobs")
        .paginate(
            SortBy="CreationTime",
            SortOrder="Descending",
            PaginationConfig={"PageSize": 100},
            **{name: value for name, value in filters.items() if value},
        )
    )
    return islice((_status(summary) for page in pages for summary in page["TrainingJobSummaries"]), limit)


def _status(facts: Mapping[str, Any]) -> Status:
    """From a description or a summary."""
    resources = facts.get("ResourceConfig", {})
    first = [*resources.get("InstancePreferences", []), *resources.get("InstanceGroups", []), resources][0]
    phases = [
        Phase(each["Status"], each["StartTime"].timestamp(), each.get("StatusMessage", ""))
        for each in facts.get("SecondaryStatusTransitions", [])
    ]
    spot = facts.get("EnableManagedSpotTraining", False)
    trained, billed = facts.get("TrainingTimeInSeconds"), facts.get("BillableTimeInSeconds")
    status = Status(
        name=facts["TrainingJobName"],
        backend="sagemaker",
        status=facts["TrainingJobStatus"],
        phase=facts.get("SecondaryStatus"),
        failure_reason=facts.get("FailureReason") or None,
        metrics={each["MetricName"]: each["Value"] for each in facts.get("FinalMetricDataList", [])},
        interruptions=sum(phase.name == "Interrupted" for phase in phases),
        instance_type=resources.get("SelectedInstanceType") or first.get("InstanceType"),
        instance_count=resources.get("SelectedInstanceCount") or (resources | first).get("InstanceCount"),
        spot=spot,
        created=facts["CreationTime"].timestamp(),
        training_seconds=trained,
        billable_seconds=billed,
        spot_saving=1 - billed / trained if spot and trained and billed is not None else None,
        phases=phases,
    )
    # A job that never got its hosts has no TrainingEndTime.
    end = facts.get("TrainingEndTime") or facts.get("LastModifiedTime")
    return replace(status, ended=end.timestamp()) if end and status.has_ended else status


def _captures(regex: str) -> bool:
    """SageMaker's regexes are Java's, and not all of those compile here."""
    try:
        return re.compile(regex).groups > 0
    except re.error:
        return False
