"""`launch drill`."""

from __future__ import annotations

from typing import Annotated

import typer

from launcher.cli.local import EngineName, EngineOption, ExactImageOption, stopping_on_signals
from launcher.cli.options import JsonOption, ProfileOption, RegionOption, SetOption, SpecArgument
from launcher.cli.terminal import say, show, show_json, table
from launcher.errors import Exit, UsageError


def drill(
    spec: SpecArgument,
    hosts: Annotated[
        str | None, typer.Option("--hosts", metavar="N,N...", help="The host counts that the attempts take in turn.")
    ] = None,
    engine: EngineOption = EngineName.auto,
    exact_image: ExactImageOption = False,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    region: RegionOption = None,
    profile: ProfileOption = None,
) -> None:
    """Test that a job survives interruptions. It runs here twice, once undisturbed, and the weights are compared."""
    from dataclasses import asdict

    from launcher.aws.account import Account
    from launcher.backends.local.backend import LocalBackend
    from launcher.workflows.drill.faults import FAULTS
    from launcher.workflows.drill.rehearsal import run_drill
    from launcher.workflows.prepare import load

    counts = [] if hosts is None else _counts(hosts)
    loaded = load(spec, overrides or (), local=True)
    backend = LocalBackend(Account(region, profile), engine=engine.value, exact_image=exact_image)
    with stopping_on_signals():
        result = run_drill(backend, loaded, counts)

    rows = [
        (number, each.hosts, each.first_step, each.last_step, each.fault and FAULTS[each.fault], each.steps_lost)
        for number, each in enumerate(result.attempts, 1)
    ]
    heading = ("attempt", "hosts", "from step", "to step", "ended by", "steps lost")
    (say if as_json else show)(f"\n{table([heading, *rows])}\n\n{result.verdict}: {result.reason}")
    if as_json:
        show_json(asdict(result))
    if not result.passed:
        say(f"\nSee what the attempts printed: launch logs {result.disturbed_job}")
        raise typer.Exit(Exit.FAILED)


def _counts(text: str) -> list[int]:
    counts = [part.strip() for part in text.split(",")]
    if not all(count.isdecimal() and int(count) for count in counts):
        raise UsageError(f"--hosts: {text!r} is not a list of host counts, such as 2,3.")
    return [int(count) for count in counts]
