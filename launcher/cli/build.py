"""`launch build`."""

from __future__ import annotations

from typing import Annotated

import typer

from launcher.cli.options import JsonOption, ProfileOption, RegionOption, SetOption, SpecArgument
from launcher.cli.terminal import show, show_json


def build(
    spec: SpecArgument,
    overrides: SetOption = None,
    push: Annotated[bool, typer.Option("--push", help="Push it to ECR, and print its URI with the digest.")] = False,
    as_json: JsonOption = False,
    region: RegionOption = None,
    profile: ProfileOption = None,
) -> None:
    """Bake the requirements and the code into an image. Prints its name."""
    from launcher.aws.account import Account
    from launcher.workflows.build import build as build_for
    from launcher.workflows.prepare import load

    image = build_for(load(spec, overrides or ()), Account(region, profile), push=push)
    if as_json:
        show_json({"image": image})
    else:
        show(image)
