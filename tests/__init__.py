"""A regular package, or the `tests` package that a dependency of the SageMaker SDK installs would hide this one."""
