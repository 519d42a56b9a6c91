"""What `launch drill` learns of two model folders from a process that has torch."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Comparison:
    """A tensor or a value is named as `file: key`."""

    tensors: int = 0  # compared, and with a finite value in them
    difference: float = 0.0  # the largest absolute one
    # Each tensor's largest difference, divided by the largest of the values that differ where that is above 1.
    scaled: dict[str, float] = field(default_factory=dict)
    mismatches: list[str] = field(default_factory=list)  # what no figure can express, in words
    values: list[str] = field(default_factory=list)  # unequal, but not tensors that can be read
    all_nan: list[str] = field(default_factory=list)  # in both folders
    some_nan: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # files that hold code, or are damaged in both folders
    uncompared: list[str] = field(default_factory=list)  # files whose bytes differ, and that gave no tensors
    opaque: list[str] = field(default_factory=list)  # those of them that are more than a short text
    # Files that one folder alone has, and that are no model. A model that one lacks is a mismatch.
    only_first: list[str] = field(default_factory=list)
    only_second: list[str] = field(default_factory=list)
    renamed: list[str] = field(default_factory=list)  # those of them that each run is found to name anew
