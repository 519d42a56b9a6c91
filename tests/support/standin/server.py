"""A stand-in for AWS on one loopback port: SageMaker training and CloudWatch Logs of its own, and moto for the rest.

It checks each CreateTrainingJob against botocore's service model and then really runs it, as processes, from what was
uploaded (cluster.py). Start it by hand with `python -m tests.support.standin`, or take a fixture:

    def test_it(standin, tmp_path):                  # or `module_standin`, for a module-scoped fixture
        name = launch("submit", spec).stdout.strip()
        job = standin.job(name)                      # training.TrainingJob
        job.request                                  # exactly what was sent
        job.wait_for_line("step 3")
        job.interrupt(sigterm=False)                 # a spot reclaim; also time_out(), stop() and end()
        assert job.wait() == "Completed", job.text()

The fixtures set AWS_ENDPOINT_URL, LAUNCH_ROLE (`standin.role`) and LAUNCH_BUCKET (`standin.bucket`, new and empty).
Afterwards they kill the jobs and drop the faults. `standin.client("s3")` is a boto3 client that no fault touches.

    standin.training.run_jobs = False                # as in the fixture `inert`: no process, Training until ended
    standin.training.no_capacity(spot=True, instance_count=2)
    standin.throttle("sagemaker:CreateTrainingJob", times=2)
    standin.lose_reply("sagemaker:CreateTrainingJob")
    standin.deny("s3:ListObjectsV2", "iam:*")
    standin.expire("logs:*", after=3)
    standin.fail("s3:PutObject", "InternalError", status=500, who="job")       # "job" is the containers' own calls
    standin.exceed_quota(limit=4, used=4)
    standin.reply("pricing:GetProducts", {"PriceList": [...]})                 # or a function of the parameters
    standin.withhold("sigterm")
    standin.give_away(bucket)                        # it now belongs to another account
    standin.made("s3:Put*")                          # the user's calls so far
    standin.logs                                     # logs.Logs: write lines, late or by the million

Operations are named SIGNING-NAME:Operation and matched as shell patterns. Pricing and Service Quotas deny every call
until they are given a reply.
"""

import json
import logging
import os
import re
import socket
import tempfile
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from io import BytesIO
from pathlib import Path
from unittest.mock import patch

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.exceptions import ClientDisconnected
from werkzeug.serving import make_server

from tests.support.standin.logs import Logs
from tests.support.standin.training import Training
from tests.support.standin.wire import ACCOUNT, JOB_KEY, PLATFORM_KEY, REGION, Call, Refusal, read_call

_TRUST = {
    "Version": "2012-10-17",
    "Statement": [{"Effect": "Allow", "Principal": {"Service": "sagemaker.amazonaws.com"}, "Action": "sts:AssumeRole"}],
}
_LOST = object()


@dataclass
class Fault:
    """Applies to matching calls once `after` of them have passed, `times` times (None: until the test ends)."""

    operation: str
    outcome: object
    times: int | None = None
    after: int = 0
    who: str = "user"
    path: str = ""  # a regex that an S3 call's /bucket/key must hold

    def strikes(self, call):
        if call.who != self.who or not fnmatchcase(call.operation, self.operation):
            return False
        if not re.search(self.path, call.path) or self.times == 0:
            return False
        if self.after:
            self.after -= 1
            return False
        self.times = self.times and self.times - 1
        return True


class StandIn:
    role = f"arn:aws:iam::{ACCOUNT}:role/training"

    def __init__(self, port=0):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.bucket = None
        self.calls: list[Call] = []
        self.faults: list[Fault] = []
        self._foreign_buckets = set()
        self._lock = threading.Lock()
        self._moto_lock = threading.Lock()
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", port, self._serve, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"
        self.client = cache(self._client)
        self._folder = tempfile.TemporaryDirectory(prefix="standin-", ignore_cleanup_errors=True)
        self.logs = Logs()
        self.training = Training(self.client("s3"), self.logs, self.url, Path(self._folder.name))
        threading.Thread(target=self._server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()

    def close(self):
        self.training.kill()
        self._server.shutdown()
        self._server.server_close()
        self._folder.cleanup()

    @contextmanager
    def in_use(self):
        """Points this process and its children here, with a new bucket; then ends the jobs and faults made since."""
        before = self.bucket, set(self.training.jobs)
        self.bucket = f"bucket-{uuid.uuid4().hex[:8]}"
        self.client("s3").create_bucket(Bucket=self.bucket)
        iam = self.client("iam")
        if not any(role["Arn"] == self.role for role in iam.list_roles()["Roles"]):
            iam.create_role(RoleName="training", AssumeRolePolicyDocument=json.dumps(_TRUST))
        self.calls.clear()
        try:
            with patch.dict(os.environ, self.environment()):
                yield self
        finally:
            self.training.kill(spare=before[1])
            self.training.reset()
            self.logs.reset()
            self.faults.clear()
            self._foreign_buckets.clear()
            self.bucket = before[0]

    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "LAUNCH_ROLE": self.role,
            "LAUNCH_BUCKET": self.bucket,
        }

    def job(self, name):
        return self.training.jobs[name]

    def keys(self, prefix="", bucket=None):
        pages = self.client("s3").get_paginator("list_objects_v2").paginate(Bucket=bucket or self.bucket, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def made(self, operation="*", who="user"):
        return [call for call in self.calls if call.who == who and fnmatchcase(call.operation, operation)]

    def fail(self, operation, code, message="injected", *, status=400, **when):
        self.faults.append(Fault(operation, Refusal(code, message, status), **when))

    def throttle(self, operation, times=1, **when):
        code, status = ("SlowDown", 503) if operation.startswith("s3:") else ("ThrottlingException", 400)
        self.fail(operation, code, "Rate exceeded", status=status, times=times, **when)

    def deny(self, *operations, **when):
        for operation in operations:
            self.fail(operation, "AccessDenied", "not authorized to perform this operation", status=403, **when)

    def expire(self, operation="*", **when):
        self.fail(operation, "ExpiredTokenException", "The security token included in the request is expired", **when)

    def exceed_quota(self, limit, used=0, needed=1, quota="ml.m5.xlarge for training job usage", **when):
        message = (
            f"The account-level service limit '{quota}' is {limit} Instances, with current utilization of {used} "
            f"Instances and a request delta of {needed} Instances. Please request an increase."
        )
        self.fail("sagemaker:CreateTrainingJob", "ResourceLimitExceeded", message, **when)

    def lose_reply(self, operation, times=1, **when):
        """The call takes effect, and then the connection drops."""
        self.faults.append(Fault(operation, _LOST, times, **when))

    def reply(self, operation, answer, **when):
        """A canned answer from a JSON service. A function gets the parameters, and may raise `wire.Refusal`."""
        self.faults.append(Fault(operation, answer, **when))

    def withhold(self, what):
        """`sigterm`, the `route` between hosts, or `write` access to S3, from the job and from its sync agent."""
        self.training.withheld.add(what)
        if what == "write":
            self.deny("s3:PutObject", "s3:CreateMultipartUpload", who="job")

    def give_away(self, bucket):
        """Creates a bucket that anyone may write to and that another account owns."""
        self.client("s3").create_bucket(Bucket=bucket)
        self._foreign_buckets.add(bucket)

    def _client(self, service):
        return boto3.Session(PLATFORM_KEY, JOB_KEY, region_name=REGION).client(service, endpoint_url=self.url)

    def _serve(self, environ, start_response):
        try:
            body = Request(environ).get_data()
        except ClientDisconnected as cut_off:  # a host was killed during an upload
            return cut_off(environ, start_response)
        environ.update({"wsgi.input": BytesIO(body), "CONTENT_LENGTH": str(len(body))})
        call = read_call(Request(environ), body)
        with self._lock:
            if call.who != "platform":
                self.calls.append(call)
            outcome = next((fault.outcome for fault in self.faults if fault.strikes(call)), None)
        try:
            response = self._answer(call, outcome, environ)
        except Refusal as refusal:
            response = refusal.response(call)
        if outcome is _LOST:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return response(environ, start_response)

    def _answer(self, call, outcome, environ):
        service, _, operation = call.operation.partition(":")
        if isinstance(outcome, Refusal):
            return outcome.response(call)
        if outcome is not None and outcome is not _LOST:
            answer = outcome(call.parameters) if callable(outcome) else outcome
        elif own := {"sagemaker": self.training, "logs": self.logs}.get(service):
            answer = own.answer(operation, call.parameters)
        elif service in ("pricing", "servicequotas"):
            raise Refusal("AccessDeniedException", f"not authorized to perform {call.operation}")
        else:
            if service == "s3" and call.path.split("/")[1] in self._foreign_buckets:
                if operation == "CreateBucket":
                    raise Refusal("BucketAlreadyExists", "The requested bucket name is not available", 409)
                if "x-amz-expected-bucket-owner" in call.headers:
                    raise Refusal("AccessDenied", "Access Denied", 403)
            # moto's conditional writes are atomic only when it serves one call at a time.
            with self._moto_lock:
                response = Response.force_type(self._moto, environ)
                response.automatically_set_content_length = False
                response.make_sequence()
                return response
        return Response(json.dumps(answer), content_type="application/x-amz-json-1.1")
