"""`launch doctor`."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import JsonOption, ProfileOption, RegionOption, SetOption
from launcher.cli.terminal import say, show, show_json, table
from launcher.errors import Exit, UsageError

if TYPE_CHECKING:
    from launcher.workflows.checkup.design import Checkup
    from launcher.workflows.doctor import Examination


class PolicyName(StrEnum):
    user = "user"
    role = "role"
    trust = "trust"


_HEADINGS = {
    "user": "The policy for whoever runs launch",
    "role": "The policy for the execution role",
    "trust": "The execution role's trust policy",
}


def doctor(
    spec: Annotated[
        Path | None, typer.Argument(metavar="SPEC", help="Also checks this job's image, inputs and quota.")
    ] = None,
    overrides: SetOption = None,
    policy: Annotated[PolicyName | None, typer.Option(help="Print only this IAM policy, and check nothing.")] = None,
    live: Annotated[bool, typer.Option("--live", help="Also run a billed job of a few minutes, as a trial.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Start that job without asking.")] = False,
    as_json: JsonOption = False,
    region: RegionOption = None,
    profile: ProfileOption = None,
) -> None:
    """Check the AWS account, and print its IAM policies. Creates nothing without --live."""
    from launcher.aws.account import Account
    from launcher.workflows.doctor import examine, examine_live, policies_for

    if live and (policy or not spec):
        raise UsageError("--live tries one spec, and cannot go with --policy. Run `launch doctor SPEC --live`.")
    account = Account(region, profile)
    if policy:
        show(_compact(policies_for(spec, overrides or (), account)[policy]))
        return
    if live and spec:
        examination = examine_live(spec, overrides or (), account, partial(_agrees, yes=yes))
    else:
        examination = examine(spec, overrides or (), account)
    if as_json:
        checks = [{"name": name, **asdict(finding)} for name, finding in examination.findings.items()]
        of_job = {"live": examination.live and asdict(examination.live)} if live else {}
        show_json({"passed": examination.passed, "checks": checks, "policies": examination.policies, **of_job})
    else:
        _render(examination)
    if not examination.passed:
        raise typer.Exit(Exit.SERVICE)


def _agrees(checkup: Checkup, *, yes: bool) -> bool:
    from launcher.units import dollars, format_duration

    plan, kind = checkup.plan, checkup.spec.resources.instance_type
    limit = f"is billed for at most {format_duration(checkup.billed_seconds)}"
    cost = f"which costs {dollars(plan.cost.worst_case)}" if plan.cost.worst_case else "at a price that is not known"
    say(f"The live job runs on {plan.hosts} x {kind}. It {limit}, {cost}. AWS enforces that limit.")
    if plan.record.baked:
        say("Its image is built and pushed first.")
    if yes:
        return True
    if not sys.stdin.isatty():
        raise UsageError("there is no terminal to ask in, so no job was started. Pass --yes to start it.")
    return typer.confirm("Start it?", err=True)


def _render(examination: Examination) -> None:
    # The findings come last, where they stay on the screen.
    for name, policy in examination.policies.items():
        show(f"{_HEADINGS[name]} (--policy {name}):\n{_compact(policy)}\n")
    rows = []
    for name, finding in examination.findings.items():
        rows.append((finding.state.upper() if finding.state == "failed" else finding.state, name, finding.message))
        if finding.remedy:
            rows.append(("", "", finding.remedy))
    show(table(rows))
    if examination.live:
        show(f"\nFor a bug report, with nothing of yours in it:\n\n{examination.live.summary}")


def _compact(policy: dict[str, Any]) -> str:
    """JSON with one statement to a line."""
    statements = ",\n".join(f"  {json.dumps(statement)}" for statement in policy["Statement"])
    return f'{{"Version": "{policy["Version"]}", "Statement": [\n{statements}\n]}}'
