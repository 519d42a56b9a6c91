"""SageMaker's training API, and the life of a job from Starting to its end."""

import threading
import time
import traceback

from botocore.exceptions import ClientError

from tests.support.standin.cluster import Cluster, objects_of
from tests.support.standin.rules import check_combinations, check_shape
from tests.support.standin.wire import ACCOUNT, REGION, Refusal

_TICK = 0.05
_PATIENCE = 300
_NO_CAPACITY = "CapacityError: Unable to provision requested ML compute capacity. Please retry using a different type."
_SPOT_SHARE = 0.3  # of the training time that is billed
_SUMMARY = ("TrainingJobName", "TrainingJobArn", "CreationTime", "TrainingEndTime", "TrainingJobStatus")


def wait_until(condition, explain=lambda: ""):
    deadline = time.monotonic() + _PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {_PATIENCE} s in vain\n{explain()}"
        time.sleep(_TICK)
    return result


def _pool_key(request):
    resources = {key: value for key, value in request["ResourceConfig"].items() if key != "KeepAlivePeriodInSeconds"}
    others = ("RoleArn", "VpcConfig", "EnableNetworkIsolation", "EnableManagedSpotTraining")
    return [resources, *map(request.get, others)]


class Training:
    def __init__(self, s3, logs, url, folder):
        self.s3, self.logs, self.url, self.folder = s3, logs, url, folder
        self.jobs = {}
        self._lock = threading.Lock()
        self.reset()

    def reset(self):
        self.run_jobs = True
        self.grace_seconds = 120
        self.shortages = []
        self.withheld = set()
        self.pools = {}  # the name of the job that holds each -> its folder

    def no_capacity(self, *, error=False, **choice):
        """Jobs that match `instance_type`, `instance_count` and `spot` wait, or with `error` fail with CapacityError.

        It holds for restarts too. `shortages.clear()` brings the capacity back.
        """
        self.shortages.append((choice, error))

    def take_pool(self, job):
        """The folder that outlasts the job: that of a matching warm pool, a new one, or None."""
        with self._lock:
            for holder in [self.jobs[name] for name in self.pools]:
                if holder.pool_status == "Available" and _pool_key(holder.request) == _pool_key(job.request):
                    self.pools[job.name] = self.pools.pop(holder.name)
                    break
            else:
                if job.keeps_alive:
                    self.pools[job.name] = self.folder / f"pool-{job.name}"
            return self.pools.get(job.name)

    def kill(self, spare=()):
        for job in [job for name, job in self.jobs.items() if name not in spare]:
            job.end("Stopped")

    def answer(self, operation, parameters):
        check_shape("sagemaker", operation, parameters)
        match operation:
            case "CreateTrainingJob":
                return self._create(parameters)
            case "DescribeTrainingJob":
                return self._find(parameters["TrainingJobName"]).describe()
            case "StopTrainingJob":
                job = self._find(parameters["TrainingJobName"])
                if job.status != "InProgress":
                    raise Refusal("ValidationException", f"The training job is in status {job.status}.")
                job.stop()
                return {}
            case "ListTrainingJobs":
                return self._list(parameters)
            case "ListTags":
                return {"Tags": self._find(parameters["ResourceArn"].rpartition("/")[2]).request.get("Tags", [])}
        raise Refusal("UnknownOperationException", f"the stand-in has no {operation}")

    def _find(self, name):
        if name not in self.jobs:
            raise Refusal("ValidationException", "Requested resource not found.")
        return self.jobs[name]

    def _create(self, request):
        check_combinations(request)
        for channel in request.get("InputDataConfig", []):
            if source := channel["DataSource"].get("S3DataSource"):
                try:
                    found = objects_of(self.s3, source)
                except (ClientError, ValueError):
                    found = None
                if not found:
                    raise Refusal("ValidationException", f'No S3 objects found under S3 URL "{source["S3Uri"]}".')
        with self._lock:
            name = request["TrainingJobName"]
            if name in self.jobs:
                raise Refusal("ResourceInUse", "Training job names must be unique within an AWS account and region.")
            self.jobs[name] = TrainingJob(request, self)
        return {"TrainingJobArn": self.jobs[name].arn}

    def _list(self, parameters):
        names = [name for name in list(self.jobs) if parameters.get("NameContains", "") in name]
        if parameters.get("SortBy") == "Name":
            names.sort()
        if parameters.get("SortOrder") == "Descending":
            names.reverse()
        start = int(parameters.get("NextToken", 0))
        end = start + parameters.get("MaxResults", 10)
        # As on AWS, the status filter comes after the page is cut.
        page = [self.jobs[name].describe() for name in names[start:end]]
        page = [job for job in page if parameters.get("StatusEquals") in (None, job["TrainingJobStatus"])]
        if wanted := parameters.get("WarmPoolStatusEquals"):
            page = [job for job in page if job.get("WarmPoolStatus", {}).get("Status") == wanted]
        summaries = [{key: job[key] for key in (*_SUMMARY, "SecondaryStatus") if key in job} for job in page]
        return {"TrainingJobSummaries": summaries} | ({"NextToken": str(end)} if end < len(names) else {})


class TrainingJob:
    def __init__(self, request, service):
        self.request = request
        self.name = request["TrainingJobName"]
        self.arn = f"arn:aws:sagemaker:{REGION}:{ACCOUNT}:training-job/{self.name}"
        self.spot = request.get("EnableManagedSpotTraining", False)
        self.keeps_alive = bool(request["ResourceConfig"].get("KeepAlivePeriodInSeconds"))
        self.status = "InProgress"
        self.failure_reason = None
        self.created, self.started, self.ended = time.time(), None, None
        self.training_seconds = 0.0  # a test may add to it, to run up a bill
        self.attempts = 0
        self._service = service
        self._runs = service.run_jobs
        self._phases = []
        self._selected = None
        self._stop_phase = self._reclaim = self._verdict = None
        self._enter("Starting", "Starting the training job")
        self._thread = threading.Thread(target=self._live, daemon=True)
        self._thread.start()

    @property
    def phase(self):
        return self._phases[-1]["Status"]

    @property
    def pool_status(self):
        if self.name not in self._service.pools:
            return "Reused" if self.keeps_alive and self.attempts else None
        return "InUse" if not self.ended else "Available" if self.keeps_alive else "Terminated"

    def text(self):
        return "\n".join([*self._service.logs.lines(self.name), self.failure_reason or ""])

    def wait(self):
        """Blocks until the job has ended, and returns its status."""
        wait_until(lambda: self.ended, self.text)
        return self.status

    def wait_for_line(self, text, count=1):
        wait_until(lambda: self.ended or self.text().count(text) >= count, self.text)
        assert self.text().count(text) >= count, f"the job is {self.status} and has not printed {text!r}\n{self.text()}"

    def wait_for_phase(self, phase):
        wait_until(lambda: self.ended or self.phase == phase, self.text)
        assert self.phase == phase, self.text()

    def stop(self, phase="Stopped"):
        self.status, self._stop_phase = "Stopping", phase

    def time_out(self, limit="MaxRuntimeExceeded"):
        self.stop(limit)

    def stop_after_waiting(self, seconds):
        """Ends a job that has no hosts as a plain Stopped, as if it had been created that long ago."""
        self._phases[0]["StartTime"] -= seconds
        self.stop()
        self.wait()

    def interrupt(self, *, sigterm=True):
        """Takes the hosts away, and returns once they are gone. The job starts again on wiped disks."""
        self.wait_for_phase("Training")
        self._reclaim = "sigterm" if sigterm else "sigkill"
        wait_until(lambda: self.ended or not self._reclaim, self.text)

    def end(self, status="Completed", reason=None):
        """Kills whatever runs, and gives the job this ending."""
        self._verdict = (status, reason)
        self._thread.join()

    def describe(self):
        output = self.request["OutputDataConfig"]["S3OutputPath"].rstrip("/")
        resources = self.request["ResourceConfig"]
        if self._selected and "InstancePreferences" in resources:
            kind, count = self._selected
            resources = resources | {"SelectedInstanceType": kind, "SelectedInstanceCount": count}
        seconds = max(1, round(self.training_seconds)) if self.started else None
        plain = self.request["OutputDataConfig"].get("CompressionType") == "NONE"
        facts = {
            "TrainingJobArn": self.arn,
            "TrainingJobStatus": self.status,
            "SecondaryStatus": self.phase,
            "SecondaryStatusTransitions": list(self._phases),
            "FailureReason": self.failure_reason,
            "ResourceConfig": resources,
            # The SDK's `attach` counts on this key in every description.
            "OutputDataConfig": {"KmsKeyId": "", **self.request["OutputDataConfig"]},
            "ModelArtifacts": {"S3ModelArtifacts": f"{output}/{self.name}/output/model{'' if plain else '.tar.gz'}"},
            "CreationTime": self.created,
            "LastModifiedTime": self.ended or self._phases[-1]["StartTime"],
            "TrainingStartTime": self.started,
            "TrainingEndTime": self.ended if self.started else None,
            "TrainingTimeInSeconds": seconds,
            "BillableTimeInSeconds": seconds and max(1, round(seconds * (_SPOT_SHARE if self.spot else 1))),
            "WarmPoolStatus": self.pool_status and {"Status": self.pool_status},
            "Tags": None,
        }
        return {key: value for key, value in (self.request | facts).items() if value is not None}

    def _enter(self, phase, message=""):
        now = time.time()
        if self._phases and self.phase == phase:
            self._phases[-1]["StatusMessage"] = message
            return
        if self._phases:
            self._phases[-1]["EndTime"] = now
        self._phases.append({"Status": phase, "StartTime": now, "StatusMessage": message})

    def _live(self):
        try:
            ending = None
            while not ending:
                ending = self._await_capacity() or self._attempt()
        except Exception:
            ending = ("Failed", f"InternalServerError: {traceback.format_exc()[-1000:]}")
        status, self.failure_reason = ending
        self._enter((status == "Stopped" and self._stop_phase) or status)
        self.status, self.ended = status, time.time()

    def _await_capacity(self):
        resources = self.request["ResourceConfig"]
        choices = [
            (choice["InstanceType"], choice.get("InstanceCount", resources.get("InstanceCount", 1)))
            for choice in resources.get("InstancePreferences", [resources])
        ]
        while not (self._verdict or self._stop_phase):
            errors = []
            for kind, count in choices:
                asked = {"instance_type": kind, "instance_count": count, "spot": self.spot}
                short = [error for choice, error in self._service.shortages if choice.items() <= asked.items()]
                if not short:
                    self._selected = (kind, count)
                    return None
                errors += short
            if all(errors):
                return "Failed", _NO_CAPACITY
            self._enter("Starting", "Insufficient capacity error from EC2 while launching instances, retrying!")
            self._check_time_limits()
            time.sleep(_TICK)
        return self._verdict or ("Stopped", None)

    def _check_time_limits(self):
        limits = self.request["StoppingCondition"]
        if self._stop_phase:
            return
        if self.training_seconds > limits.get("MaxRuntimeInSeconds", 86400):
            self.time_out("MaxRuntimeExceeded")
        elif time.time() - self.created > limits.get("MaxWaitTimeInSeconds", float("inf")):
            self.time_out("MaxWaitTimeExceeded")

    def _attempt(self):
        """The job's ending, or None where it must start again."""
        self.attempts += 1
        self.started = self.started or time.time()
        self._enter("Downloading", "Downloading input data")
        kind, count = self._selected
        with Cluster(self, kind, count if self._runs else 0, self._service) as cluster:
            cluster.start()
            self._enter("Training", "Training image download completed. Training in progress.")
            while not (self._verdict or self._stop_phase or self._reclaim or cluster.has_ended()):
                time.sleep(_TICK)
                self.training_seconds += _TICK
                self._check_time_limits()
            if self._verdict:
                return self._verdict
            if self._reclaim:
                if self._reclaim == "sigterm":
                    cluster.terminate(lambda: self._verdict)
                    cluster.flush_checkpoints()
                cluster.kill()
                # The log's clock counts whole milliseconds, and this attempt's last line must not seem the next one's.
                time.sleep(0.002)
                self._enter("Interrupted", "Training job interrupted")
                self._enter("Starting", "Starting the training job")
                self._reclaim = None
                return None
            stopped = bool(self._stop_phase)
            if stopped:
                self._enter("Stopping", "Stopping the training job")
            failure = None if stopped else cluster.failure()
            cluster.terminate(lambda: self._verdict)
            self._enter("Uploading", "Uploading generated training model")
            cluster.flush_checkpoints()
            cluster.upload_artifacts()
        return ("Stopped", None) if stopped else ("Failed", failure) if failure else ("Completed", None)
