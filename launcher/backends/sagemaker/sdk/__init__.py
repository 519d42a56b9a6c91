"""All that imports the SageMaker SDK, which is an optional extra and takes seconds to load."""

from launcher.errors import UsageError

try:
    import sagemaker.pytorch  # noqa: F401
except ImportError as error:
    raise UsageError(
        f"estimators need version 2 of the SageMaker SDK ({error}). Install launch with its extra `sdk`, "
        "or run `pip install 'sagemaker<3'`."
    ) from error
