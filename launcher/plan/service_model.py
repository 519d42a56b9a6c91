"""botocore's model of SageMaker, read once for the check of a request and for the clients: it takes 30 ms."""

import os
from functools import cache
from typing import Any

from botocore.loaders import JSONFileLoader, Loader

_NAME = os.path.join("sagemaker", "2017-07-24", "service-2")
_read_once = cache(JSONFileLoader().load_file)


class ModelFiles(JSONFileLoader):
    def load_file(self, file_path: str) -> Any:
        return _read_once(file_path) if file_path.endswith(_NAME) else super().load_file(file_path)


@cache
def shapes() -> dict[str, Any]:
    # Not through a session, whose further imports and search would slow every offline command.
    return Loader(file_loader=ModelFiles()).load_data(_NAME)["shapes"]
