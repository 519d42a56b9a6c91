"""`launch resume`."""

from __future__ import annotations

from launcher.cli.attach import FollowOption, WaitOption, attend, upload_bars
from launcher.cli.local import stopping_on_signals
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
    from functools import partial

    from launcher.aws.account import Account
    from launcher.backends.sagemaker.job import SageMakerJob
    from launcher.cli import render
    from launcher.workflows.find import find_job

    account = Account(region, profile)
    earlier = find_job(job, account)
    if isinstance(earlier, SageMakerJob):
        from launcher.backends.sagemaker.fallback import needs_walking
        from launcher.backends.sagemaker.resume import resume as resume_on_sagemaker

        with upload_bars() as on_upload:
            started = resume_on_sagemaker(earlier, overrides or (), on_upload=on_upload)
        attend(started, walks=needs_walking(started), follow=follow, wait=wait, as_json=as_json)
        return

    from launcher.backends.local.runner import resume_local

    with stopping_on_signals():
        show = partial(render.log_line, to_stderr=as_json)
        ended = resume_local(earlier, overrides or (), on_line=show, account=account)
    render.finish(ended, ended.status(), as_json)
