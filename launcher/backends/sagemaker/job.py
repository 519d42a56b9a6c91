"""A SageMaker training job, whether launch submitted it or not."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from launcher.aws.account import Account
from launcher.aws.errors import DENIED, AwsError, tolerating, translated
from launcher.aws.objects import AccountStore, Objects
from launcher.backends.sagemaker import history
from launcher.backends.sagemaker.as_sent import as_sent
from launcher.backends.sagemaker.logs import LogReader
from launcher.backends.sagemaker.plain_files import under_prefix
from launcher.backends.sagemaker.prices import hourly_prices
from launcher.contract.hyperparameters import decode_hyperparameter
from launcher.contract.layout import RECORD_CHANNEL
from launcher.contract.record import JobRecord, RecordError
from launcher.errors import REGEX_ERRORS, LaunchError, NoSuchJob, ServiceError
from launcher.jobs.job import Artifact, TrainingJob
from launcher.jobs.logs import LogLine
from launcher.jobs.plain_files import PlainFiles
from launcher.jobs.status import Phase, Status
from launcher.plan.names import JOB_NAME

_QUICKEST_POLL, _SLOWEST_POLL = 0.5, 10.0
_STOP_FILE = "stop.json"
_SEARCH_MARGIN_SECONDS = 86400
# AWS says where an uncompressed model goes, and not where the other output does. It may even stay an archive.
_PLAIN_FOLDERS = {"model": ["model/"], "output": ["output/", "data/"]}


class SageMakerJob(TrainingJob):
    backend = "sagemaker"

    def __init__(self, account: Account, name: str) -> None:
        super().__init__(name)
        self.account = account
        self._objects = Objects(account)
        self._latest: dict[str, Any] | None = None
        self.is_known_to_run = False  # as of the last that AWS said
        self._attached_at = time.monotonic()
        self.poll_seconds = _QUICKEST_POLL

    @property
    def description(self) -> dict[str, Any]:
        """The latest DescribeTrainingJob, for the fields that do not change."""
        return self._latest or self._refresh()

    def channel_uri(self, name: str) -> str | None:
        sources = {each["ChannelName"]: each["DataSource"] for each in self.description.get("InputDataConfig", [])}
        return sources.get(name, {}).get("S3DataSource", {}).get("S3Uri")

    def beside_record(self, file: str) -> str:
        """Where clients leave word for each other about this job."""
        return f"{str(self.channel_uri(RECORD_CHANNEL)).rpartition('/')[0]}/{file}"

    def leave_note(self, uri: str, body: bytes) -> None:
        """Under the job's KMS key, without which its bucket may refuse the write."""
        Objects(self.account, self.record.spec["aws"].get("kms_key") if self.record else None).write(uri, body)

    def remember(self) -> None:
        """Makes it this user's `last`, and notes where it runs."""
        history.remember(self.name, self.account.region, self.account.profile)

    def fetch(self, folder: str | Path) -> list[Path]:
        with translated("s3:GetObject"):
            return super().fetch(folder)

    def _refresh(self) -> dict[str, Any]:
        absent = NoSuchJob(f"no job is named {self.name} in {self.account.region}. See `launch list`.")
        if not JOB_NAME.fullmatch(self.name):
            raise absent
        with self._saying_how_to_reattach():
            try:
                self._latest = self.account.client("sagemaker").describe_training_job(TrainingJobName=self.name)
            except AwsError as error:
                # The model says ResourceNotFound, and the service ValidationException.
                if error.absent or error.code == "ValidationException":
                    raise absent from None
                raise
        self.is_known_to_run = self._latest["TrainingJobStatus"] == "InProgress"
        # A long watch slows down, as the rate limit is the whole account's.
        self.poll_seconds = min(max((time.monotonic() - self._attached_at) / 20, _QUICKEST_POLL), _SLOWEST_POLL)
        return self._latest

    @contextmanager
    def _saying_how_to_reattach(self) -> Iterator[None]:
        try:
            yield
        except ServiceError as error:
            # Told only to try again, the user or a CI step would pay for a second job.
            advice = f"The job still runs. Reattach with `launch logs -f {self.name}` or `launch wait {self.name}`."
            if self.is_known_to_run and advice not in str(error):
                error.args = (f"{error}\n{advice}",)
            raise

    def describe(self) -> Status:
        return status_from(self._refresh())

    def priced(self, status: Status) -> Status:
        if not (status.billable_seconds and status.instance_type and status.instance_count):
            return status
        # The status names only the first group of a mixed cluster, whose price would pass for the whole bill.
        if len(self.description["ResourceConfig"].get("InstanceGroups", [])) > 1:
            return status
        price = None
        try:
            with tolerating(*DENIED):
                resources = self.record.spec["resources"] if self.record else {}
                if resources.get("instance_type") == status.instance_type:
                    price = resources.get("hourly_price")
        except LaunchError as error:
            self._say_once(logging.WARNING, f"the cost of {self.name} is not known: {error}")
            return status
        price = price or hourly_prices(self.account, [status.instance_type]).get(status.instance_type)
        # On spot, AWS shortens the billed time and keeps the on-demand rate.
        return replace(status, cost=price and price * status.instance_count * status.billable_seconds / 3600)

    def sibling(self, name: str) -> SageMakerJob:
        return SageMakerJob(self.account, name)

    def foreign_settings(self) -> dict[str, Any]:
        status, given = status_from(self.description), self.description.get("HyperParameters", {})
        own = {name: decode_hyperparameter(text) for name, text in given.items() if not name.startswith("sagemaker_")}
        return {
            "resources": {"instance_type": status.instance_type, "instance_count": status.instance_count},
            "spot": status.spot or None,
            "hyperparameters": own,
            "image": self.description.get("AlgorithmSpecification", {}).get("TrainingImage"),
        }

    @cached_property
    def record(self) -> JobRecord | None:
        uri = self.channel_uri(RECORD_CHANNEL)
        stored = uri and self._objects.read(uri)
        try:
            return as_sent(JobRecord.from_json(stored.body), self.description) if stored else None
        except RecordError as error:
            raise LaunchError(f"{uri}: {error}") from None

    def metric_regexes(self) -> dict[str, str]:
        if self.channel_uri(RECORD_CHANNEL):
            with tolerating(*DENIED):
                return super().metric_regexes()
        definitions = self.description.get("AlgorithmSpecification", {}).get("MetricDefinitions", [])
        return {each["Name"]: each["Regex"] for each in definitions if _captures(each["Regex"])}

    def lines(self, *, follow: bool = False, since: float | None = None, host: str | None = None) -> Iterator[LogLine]:
        self._refresh()
        reader = LogReader(self.account, self.name, since=since, host=host)
        with self._saying_how_to_reattach():
            yield from reader.follow(self._ended_at) if follow else reader.forwards()

    def _ended_at(self) -> float | None:
        status = self.describe()
        return (status.ended or status.created) if status.has_ended else None

    def lines_backwards(self, *, host: str | None = None) -> Iterator[LogLine]:
        return LogReader(self.account, self.description["TrainingJobName"], host=host).backwards()

    def search(self, text: str, *, since: float) -> Iterator[LogLine]:
        # All of an account's jobs share one log group, and CloudWatch answers a wider search with more empty pages.
        status = status_from(self.description)
        since = max(since, (status.created or 0) - _SEARCH_MARGIN_SECONDS)
        until = status.ended and status.ended + _SEARCH_MARGIN_SECONDS
        return LogReader(self.account, status.name, since=since).search(text, until)

    def checkpoint_store(self) -> AccountStore | None:
        uri = self.description.get("CheckpointConfig", {}).get("S3Uri")
        if not uri and (record := self.record):
            uri = record.settings.checkpoints.uri
        return AccountStore(uri, self.account.client("s3")) if uri else None

    def request_sample(self) -> None:
        if (record := self.record) and record.inbox_uri:
            self.leave_note(record.inbox_uri, os.urandom(8).hex().encode())

    def request_stop(self) -> None:
        try:
            self.account.client("sagemaker").stop_training_job(TrainingJobName=self.name)
        except AwsError:
            if self.describe().status == "InProgress":
                raise

    def forbid_fallback(self) -> None:
        if (record := self.record) and record.choice + 1 < len(self.choices):
            self.leave_note(self.beside_record(_STOP_FILE), b'{"format": 1}')

    def fallback_is_forbidden(self) -> bool:
        return self._objects.head(self.beside_record(_STOP_FILE)) is not None

    def artifact_uri(self, kind: Artifact) -> str:
        plain = self.plain_files(kind)
        return plain.uri if plain else self._in_output(f"{kind}.tar.gz")

    def _in_output(self, name: str) -> str:
        return f"{self.description['OutputDataConfig']['S3OutputPath'].rstrip('/')}/{self.name}/output/{name}"

    def plain_files(self, kind: Artifact) -> PlainFiles | None:
        if self.description["OutputDataConfig"].get("CompressionType") != "NONE":
            return None
        listings = (under_prefix(self._objects, self._in_output(folder)) for folder in _PLAIN_FOLDERS[kind])
        return next((each for each in listings if each.files), None)

    def open_artifact(self, kind: Artifact) -> IO[bytes] | None:
        try:
            return self._objects.open(self._in_output(f"{kind}.tar.gz"))
        except AwsError as error:
            # To someone who may not list the bucket, S3 reports an absent object as denied.
            if error.absent or (error.denied and kind == "output" and self._objects.head(self.artifact_uri("model"))):
                return None
            raise


def status_from(facts: Mapping[str, Any]) -> Status:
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
    except REGEX_ERRORS:
        return False
