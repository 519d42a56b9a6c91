"""`launch submit`."""

import json
from functools import partial
from typing import Annotated

import typer

from launcher.cli.attach import FollowOption, WaitOption, attend
from launcher.cli.options import JsonOption, ProfileOption, RegionOption, SetOption, SpecArgument
from launcher.cli.terminal import say
from launcher.errors import UsageError

_KEY_HELP = "A repeat with the same key returns the first job, as a retried CI step needs."


def submit(
    spec: SpecArgument,
    overrides: SetOption = None,
    follow: FollowOption = False,
    wait: WaitOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check with AWS and show the plan. Send nothing.")] = False,
    sdk: Annotated[bool, typer.Option("--sdk", help="Submit through the SageMaker SDK's estimator.")] = False,
    build: Annotated[bool, typer.Option("--build", help="Bake code and requirements into an image first.")] = False,
    key: Annotated[str | None, typer.Option("--idempotency-key", metavar="KEY", help=_KEY_HELP)] = None,
    as_json: JsonOption = False,
    region: RegionOption = None,
    profile: ProfileOption = None,
) -> None:
    """Start the job on SageMaker, and print its name."""
    from launcher.aws.account import Account
    from launcher.backends.sagemaker.backend import SageMakerBackend
    from launcher.workflows import start
    from launcher.workflows.prepare import load

    if dry_run and (follow or wait):
        raise UsageError("--dry-run starts no job, so there is none to follow or wait for.")
    loaded, account = load(spec, overrides or ()), Account(region, profile)
    if not loaded.aws.role:
        from launcher.workflows.doctor import policies_for

        # The refusal follows. Whoever has no role yet needs these to make one.
        policies = policies_for(spec, overrides or (), account)
        say(f"An execution role needs this trust policy:\n{json.dumps(policies['trust'])}\n")
        say(f"and at least this policy:\n{json.dumps(policies['role'])}\n")
    backend = SageMakerBackend(account, build=build, sdk=sdk)
    if dry_run:
        from launcher.cli.plans import show_plan

        show_plan(*start.dry_run(backend, loaded, key), as_json, keyed=key is not None)
    else:
        begin = partial(start.start, spec=loaded, key=key, baked=build)
        attend(backend, begin, follow=follow, wait=wait, as_json=as_json)
