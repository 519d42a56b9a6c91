"""`launch clean`."""

import sys
from typing import Annotated

import typer

from launcher.cli.options import JsonOption
from launcher.cli.terminal import say, show, show_json, table
from launcher.errors import UsageError


def clean(
    older_than: Annotated[str, typer.Option("--older-than", metavar="AGE", help="Spare what is newer.")] = "7d",
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove without asking.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Remove old local runs, bundles and images. Nothing in AWS is touched."""
    from dataclasses import asdict

    from launcher.units import format_size, parse_duration
    from launcher.workflows.clean import find_leftovers, remove

    try:
        seconds = 0 if older_than == "0" else parse_duration(older_than)
    except ValueError as error:
        raise UsageError(f"--older-than: {error}") from None
    leftovers = find_leftovers(seconds)
    # An image's size counts the layers that it shares with others.
    bound = "up to " * any(each.kind == "image" for each in leftovers)
    total = bound + format_size(sum(each.size for each in leftovers))
    listing = table((each.kind, each.name, format_size(each.size)) for each in leftovers)
    (say if as_json else show)(listing or f"Nothing is older than {older_than}.")

    question = f"Remove these ({total}), with the jobs' models and checkpoints?"
    removing = bool(leftovers) and not dry_run and (yes or (sys.stdin.isatty() and typer.confirm(question, err=True)))
    if removing:
        for leftover in leftovers:
            remove(leftover)
        say(f"Removed {total}.")
    elif leftovers:
        say(f"Nothing was removed. --yes would free {total}.")
    if as_json:
        show_json({"removed": removing, "items": list(map(asdict, leftovers))})
