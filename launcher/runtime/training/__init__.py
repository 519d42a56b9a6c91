"""The job and its loop: what a training script drives, with torch."""
