"""Finds jobs on both back ends."""

from __future__ import annotations

import logging
import re
from difflib import get_close_matches
from heapq import nlargest
from itertools import islice

from launcher.aws.account import Account
from launcher.aws.errors import AwsError, NotSetUp
from launcher.backends.local.job import LocalJob, local_names
from launcher.backends.sagemaker.history import Submitted, submitted
from launcher.errors import LaunchError, NoSuchJob, ServiceError, UsageError
from launcher.jobs.job import Job
from launcher.jobs.status import Status

log = logging.getLogger(__name__)

_SHOWN_MATCHES = 5


def known_names() -> list[str]:
    """Without asking AWS."""
    return [*local_names(), *submitted()]


def find_job(name: str, account: Account | None = None) -> Job:
    """The job with this name or unique prefix, or the user's own `last`. A local job needs no AWS."""
    account = account or Account()
    here, sent = local_names(), submitted()
    if name == "last":
        name = _last(here, sent)
    if name in here:
        return LocalJob(name)
    if name in sent:
        return _on_sagemaker(name, account, sent)
    if not re.fullmatch(r"[a-zA-Z0-9-]{1,63}", name):
        advice = (
            "That is a spec; its newest job may be `last`."
            if name.endswith((".yaml", ".yml"))
            else "See `launch list`."
        )
        raise NoSuchJob(f"no job is named {name!r}. {advice}")

    matches = {each for each in (*here, *sent) if each.startswith(name)}
    if not matches or matches & sent.keys():
        try:
            listed = _names_on_sagemaker(name, account)
        except ServiceError as error:
            if not sent and isinstance(error, NotSetUp):
                message = f"no local job is named {name}, and SageMaker was not asked: {error}{_job_meant(name)}"
                raise NoSuchJob(message) from None
            if not matches:
                raise
            listed = set()
        matches = {name} if name in listed else matches | listed
    if not matches:
        advice = _job_meant(name) or " See `launch list`, or pass --region."
        raise NoSuchJob(f"no job is named {name}, here or in {account.region}.{advice}")
    if len(matches) > 1:
        some = sorted(matches, reverse=True)[: _SHOWN_MATCHES + 1]
        shown = ", ".join(some[:_SHOWN_MATCHES]) + (" and more" if len(some) > _SHOWN_MATCHES else "")
        raise UsageError(f"{name} is the start of several jobs' names: {shown}. Type more of it.")
    (name,) = matches
    return LocalJob(name) if name in here else _on_sagemaker(name, account, sent)


def _job_meant(name: str) -> str:
    """Names differ mostly in their digits, so only a slip of a character or two counts."""
    matches = get_close_matches(name, known_names(), n=1, cutoff=0.9) or get_close_matches(name, ["last"], cutoff=0.7)
    return f" Did you mean {matches[0]}?" if matches else ""


def _last(here: list[str], sent: dict[str, Submitted]) -> str:
    started = {each.name: each.time for each in sent.values()} | {each.name: each.created or 0 for each in _local(here)}
    if not started:
        raise NoSuchJob("`last` means the job that you last started from this machine, and there is none yet.")
    return max(started, key=started.__getitem__)


def _local(names: list[str]) -> list[Status]:
    statuses = []
    for name in names:
        try:
            statuses.append(LocalJob(name)._describe())
        except LaunchError as error:
            log.warning("%s", error)
    return statuses


def _on_sagemaker(name: str, account: Account, sent: dict[str, Submitted]) -> Job:
    from launcher.backends.sagemaker.job import SageMakerJob

    if name in sent:
        account = Account(account._given_region or sent[name].region, account.profile or sent[name].profile)
    return SageMakerJob(account, name)


def _names_on_sagemaker(prefix: str, account: Account) -> set[str]:
    from launcher.backends.sagemaker import job as sagemaker

    if not prefix.endswith("-"):
        try:
            return {sagemaker.SageMakerJob(account, prefix)._describe().name}
        except NoSuchJob:
            pass
    listed = (status.name for status in sagemaker.list_jobs(account, contains=prefix) if status.name.startswith(prefix))
    try:
        return set(islice(listed, _SHOWN_MATCHES + 1))
    except AwsError as error:
        if error.denied:
            return set()
        raise


def list_jobs(account: Account, *, local_only: bool, status: str | None, limit: int) -> list[Status]:
    """The newest first. Where AWS is not set up, the local ones are still listed."""
    jobs = [each for each in _local(local_names()) if status in (None, each.status)]
    if not local_only:
        from launcher.backends.sagemaker import job as sagemaker

        try:
            jobs += sagemaker.list_jobs(account, status=status, limit=limit)
        except ServiceError as error:
            if not (jobs or isinstance(error, NotSetUp)):
                raise
            (log.info if isinstance(error, NotSetUp) else log.warning)("SageMaker's jobs are not listed: %s", error)
    return nlargest(limit, jobs, key=lambda each: each.created or 0)
