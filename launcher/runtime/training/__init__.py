"""The job, its loop and its checkpoints: all that runs in a rank, with torch."""
