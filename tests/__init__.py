"""A regular package, because a dependency of the SageMaker SDK installs one named `tests` that would hide it."""
