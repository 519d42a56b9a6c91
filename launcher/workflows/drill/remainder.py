"""Weighs what differs between two model folders and is no readable tensor, against a second undisturbed run.

A date or a path differs between any two runs. What differs only after an interruption is lost state.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from launcher.contract.comparison import Comparison
from launcher.contract.folders import some_of
from launcher.errors import LaunchError
from launcher.workflows.drill.verdicts import SAVE_ADVICE, Ruling

# A record of the attempt, which a restart rightly begins anew.
_LOG = re.compile(r"\.log$|\.tfevents\.|(?<![a-z])(logs?|history|metrics)\.(txt|csv|tsv|jsonl?)$")


def in_doubt(found: Comparison, *, across_counts: bool) -> list[str]:
    """Across counts a small value, such as the world size, rightly differs."""
    names = found.opaque if across_counts else dict.fromkeys([*found.values, *found.uncompared])
    return [name for name in names if not _LOG.search(name)]


def weigh(found: Comparison, again: Comparison, *, across_counts: bool) -> Ruling | None:
    """None where a pass stands. Raises LaunchError where what may be the model cannot be judged."""
    varying = {*again.values, *again.uncompared}
    lost = [name for name in in_doubt(found, across_counts=across_counts) if name not in varying]
    if lost and not across_counts:
        advice = "Put what it comes from in the checkpoint, or keep it out of the model folder."
        return Ruling("diverged", f"Two undisturbed runs agree on {some_of(lost)}, and this one does not. {advice}")
    # No date explains why the tensors in a pickle differ.
    if unjudged := {*lost, *(file for file in found.unread if file in found.values)}:
        raise LaunchError(
            f"the drill shows nothing: the runs differ in {some_of(list(unjudged))}, which cannot be read as tensors, "
            f"so rounding cannot be told from a broken resume. {SAVE_ADVICE} Other files belong in SM_OUTPUT_DATA_DIR."
        )
    return None


def without_varying_names(found: Comparison, again: Comparison) -> Comparison:
    """Files that each run names anew, as TensorBoard's are, are no mismatch."""
    pairs = list(product(set(map(_words, again.only_first)), set(map(_words, again.only_second))))
    varying = {*again.only_first} & {*found.only_first}
    varying |= {name for name in found.only_second if any(_fits(_words(name), *pair) for pair in pairs)}
    return replace(
        found,
        renamed=sorted(varying),
        only_first=[name for name in found.only_first if name not in varying],
        only_second=[name for name in found.only_second if name not in varying],
    )


def _words(name: str) -> tuple[str, ...]:
    """Any word with a digit is blank, since two runs may share a date or a process id by chance."""
    return tuple(word if word.isalpha() else "" for word in re.findall(r"[^\W_]+", name))


def _fits(words: Sequence[str], one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether a name has all that two others have in common."""
    return len(words) == len(one) == len(other) and all(
        word == this or this != that or not this for word, this, that in zip(words, one, other, strict=True)
    )
