"""`launch doctor`."""

from __future__ import annotations

import json
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import JsonOption, ProfileOption, RegionOption, SetOption
from launcher.cli.terminal import show, show_json, table
from launcher.errors import Exit

if TYPE_CHECKING:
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
        Path | None, typer.Argument(metavar="[SPEC]", help="Also checks this job's image, inputs and quota.")
    ] = None,
    overrides: SetOption = None,
    policy: Annotated[PolicyName | None, typer.Option(help="Print only this IAM policy, and check nothing.")] = None,
    as_json: JsonOption = False,
    region: RegionOption = None,
    profile: ProfileOption = None,
) -> None:
    """Check the AWS account, and print its IAM policies. Creates nothing."""
    from launcher.aws.account import Account
    from launcher.workflows.doctor import examine, policies_for

    account = Account(region, profile)
    if policy:
        show(_compact(policies_for(spec, overrides or (), account)[policy]))
        return
    examination = examine(spec, overrides or (), account)
    if as_json:
        checks = [{"name": name, **asdict(finding)} for name, finding in examination.findings.items()]
        show_json({"passed": examination.passed, "checks": checks, "policies": examination.policies})
    else:
        _render(examination)
    if not examination.passed:
        raise typer.Exit(Exit.SERVICE)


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


def _compact(policy: dict[str, Any]) -> str:
    """JSON with one statement to a line."""
    statements = ",\n".join(f"  {json.dumps(statement)}" for statement in policy["Statement"])
    return f'{{"Version": "{policy["Version"]}", "Statement": [\n{statements}\n]}}'
