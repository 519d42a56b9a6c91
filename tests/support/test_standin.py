"""The stand-in must refuse what AWS refuses and keep its order of events, or its tests would prove little."""

from bisect import bisect_right

import pytest
from botocore.exceptions import ClientError

from tests.support.cloud import foreign_job

MISSING = {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": "s3://absent/data/"}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"TrainingJobName": "my_net"}, "pattern"),
        ({"HyperParameters": {"long": "x" * 2501}}, "2500"),
        ({"Tags": [{"Key": "a,b", "Value": ""}]}, "pattern"),
        ({"ResourceConfig": {"InstanceType": "ml.none.large"}}, "enum"),
        ({"EnableManagedSpotTraining": True}, "MaxWaitTimeInSeconds"),
        ({"InputDataConfig": [{"ChannelName": "train", "DataSource": MISSING}]}, "No S3 objects"),
    ],
)
def test_it_refuses_what_boto3_and_moto_let_through(standin, fields, message):
    with pytest.raises(ClientError, match=message):
        foreign_job(standin, "refused", **fields)


def test_a_line_is_stamped_within_the_attempt_that_wrote_it_however_short(standin, monkeypatch):
    monkeypatch.setattr("tests.support.standin.training._TICK", 0.0001)
    job, stream = foreign_job(standin, "brief"), "brief/algo-1-1"
    for _ in range(50):
        job.wait_for_phase("Training")
        standin.logs.write(stream, "a line")
        job.interrupt()
    phases = job.describe()["SecondaryStatusTransitions"]
    starts = [phase["StartTime"] for phase in phases if phase["Status"] == "Training"]
    assert [bisect_right(starts, stamp / 1000) for stamp, _ in standin.logs.streams[stream]] == list(range(1, 51))
