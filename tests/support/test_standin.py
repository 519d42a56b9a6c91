"""The stand-in must refuse what AWS refuses and keep its order of events, or its tests would prove little."""

import socket
from bisect import bisect_right
from urllib.parse import urlsplit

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


def test_an_upload_that_is_cut_off_stores_nothing_and_is_no_error_of_the_server(standin, caplog):
    address = urlsplit(standin.url)
    with socket.create_connection((address.hostname, address.port)) as host:
        host.sendall(f"PUT /{standin.bucket}/piece HTTP/1.1\r\nContent-Length: 100\r\n\r\nhalf".encode())
        host.shutdown(socket.SHUT_WR)
        assert host.makefile().readline().split()[1] == "400"
    assert standin.client("s3").list_objects_v2(Bucket=standin.bucket)["KeyCount"] == 0
    assert "Traceback" not in caplog.text
