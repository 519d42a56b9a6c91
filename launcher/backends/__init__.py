"""The two places where a job runs. Neither knows of the other."""
