"""YAML and `--set` to a validated JobSpec."""
