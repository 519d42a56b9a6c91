"""A JobSpec to the exact request, offline."""
