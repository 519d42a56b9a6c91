"""A job, its run and its back end, alike for this machine and SageMaker."""
