"""What is read from a job's log and record: causes, curves and comparisons."""
