"""The source bundle and the container image."""
