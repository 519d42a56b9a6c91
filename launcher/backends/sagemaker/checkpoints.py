"""The runtime's checkpoint catalog, read with the user's credentials."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from launcher.aws.errors import AwsError, translated
from launcher.contract.catalog import StoredCheckpoint, stored_checkpoints
from launcher.contract.storage import S3Store

if TYPE_CHECKING:
    from launcher.aws.account import Account


class _AccountStore(S3Store):
    @contextmanager
    def _asking(self, verb: str, key: str) -> Iterator[None]:
        try:
            with translated(f"the {verb} of {self.uri}{key}"):
                yield
        except AwsError as error:
            if error.code == "NoSuchKey":
                raise FileNotFoundError(f"{self.uri}{key} does not exist.") from error
            raise


def checkpoints_at(account: Account, uri: str) -> list[StoredCheckpoint]:
    return stored_checkpoints(_AccountStore(uri, account.client("s3")))
