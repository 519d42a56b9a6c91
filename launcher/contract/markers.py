"""The endings of file names that mean something to SageMaker's sync agent."""

# It passes over names that end so, which keeps half-written files out of S3.
UNFINISHED = ".sagemaker-ignore"
# It puts these beside a file, though AWS does not promise them.
UPLOADING = ".sagemaker-uploading"
UPLOADED = ".sagemaker-uploaded"
MARKERS = (UPLOADING, UPLOADED)
