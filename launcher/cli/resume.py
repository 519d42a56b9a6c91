"""`launch resume`."""

from __future__ import annotations

from functools import partial

from launcher.cli.attach import FollowOption, WaitOption, attend
from launcher.cli.jobs import find
from launcher.cli.local import run_in_foreground
from launcher.cli.options import JobArgument, JsonOption, ProfileOption, RegionOption, SetOption


def resume(
    job: JobArgument,
    overrides: SetOption = None,
    follow: FollowOption = False,
    wait: WaitOption = False,
    as_json: JsonOption = False,
    region: RegionOption = None,
    profile: ProfileOption = None,
) -> None:
    """Continue a job that has ended, from its last checkpoint. A local one runs in the foreground."""
    from launcher.workflows import start

    run = find(job, region, profile)
    begin = partial(start.resume, job=run.job, overrides=overrides or ())
    if run.backend.blocks:
        run_in_foreground(run.backend, begin, as_json)
    else:
        attend(run.backend, begin, follow=follow, wait=wait, as_json=as_json)
