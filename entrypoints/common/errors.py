"""The error of bad input."""


class DataError(ValueError):
    """An input cannot be used, and the message names the file. `launch why` knows this class by its name."""
