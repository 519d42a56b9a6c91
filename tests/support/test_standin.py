"""The stand-in must refuse what AWS refuses, or the tests that submit to it would prove little."""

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
