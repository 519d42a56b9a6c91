"""Finds jobs on both back ends."""

import logging
import sys
from difflib import get_close_matches
from heapq import nlargest
from itertools import islice

from launcher.aws.account import Account
from launcher.aws.errors import DENIED, NotSetUp, tolerating
from launcher.backends.local.backend import LocalBackend
from launcher.backends.local.job import local_names
from launcher.backends.sagemaker.backend import SageMakerBackend
from launcher.backends.sagemaker.history import Submitted, submitted
from launcher.errors import NoSuchJob, ServiceError, UsageError
from launcher.jobs.run import Run
from launcher.jobs.status import Status
from launcher.plan.names import JOB_NAME

log = logging.getLogger(__name__)

_SHOWN_MATCHES = 5


def known_names() -> list[str]:
    """Without asking AWS."""
    return [*local_names(), *submitted()]


def find_run(name: str, account: Account) -> Run:
    """From the job with this name or unique prefix, or the user's own `last`. A local job needs no AWS."""
    here, sent = local_names(), submitted()
    if name == "last":
        name = _last(LocalBackend(account), sent)
    elif name not in here and name not in sent:
        name = _completed(name, account, here, sent)
    if name in sent and name not in here:
        account = Account(account.given_region or sent[name].region, account.profile or sent[name].profile)
    backend = LocalBackend(account) if name in here else SageMakerBackend(account)
    return Run(backend, backend.find(name))


def _completed(name: str, account: Account, here: list[str], sent: dict[str, Submitted]) -> str:
    """The one name that starts so."""
    if not JOB_NAME.fullmatch(name):
        advice = (
            "That is a spec; its newest job may be `last`."
            if name.endswith((".yaml", ".yml"))
            else "See `launch list`."
        )
        raise NoSuchJob(f"no job is named {name!r}. {advice}")

    matches = {each for each in (*here, *sent) if each.startswith(name)}
    if not matches or matches & sent.keys():
        try:
            listed = _names_on(SageMakerBackend(account), name)
        except ServiceError as error:
            if not sent and isinstance(error, NotSetUp):
                message = f"no local job is named {name}, and SageMaker was not asked: {error}{_job_meant(name)}"
                raise NoSuchJob(message) from None
            if not matches:
                unknown = f"no local job is named {name}, and SageMaker could not be asked: {error}{_job_meant(name)}"
                raise ServiceError(unknown) from error
            log.warning("%s is looked for only among the jobs started from this machine: %s", name, error)
            listed = set()
        matches = {name} if name in listed else matches | listed
    if not matches:
        advice = _job_meant(name) or " See `launch list`, or pass --region."
        raise NoSuchJob(f"no job is named {name}, here or in {account.region}.{advice}")
    if len(matches) > 1:
        some = sorted(matches, reverse=True)[: _SHOWN_MATCHES + 1]
        shown = ", ".join(some[:_SHOWN_MATCHES]) + (" and more" if len(some) > _SHOWN_MATCHES else "")
        raise UsageError(f"{name} is the start of several jobs' names: {shown}. Type more of it.")
    return matches.pop()


def _job_meant(name: str) -> str:
    """Names differ mostly in their digits, so only a slip of a character or two counts."""
    matches = get_close_matches(name, known_names(), n=1, cutoff=0.9) or get_close_matches(name, ["last"], cutoff=0.7)
    return f" Did you mean {matches[0]}?" if matches else ""


def _last(local: LocalBackend, sent: dict[str, Submitted]) -> str:
    started = {each.name: each.time for each in sent.values()}
    started |= {each.name: each.created or 0 for each in local.list_jobs()}
    if not started:
        raise NoSuchJob("`last` means the job that you last started from this machine, and there is none yet.")
    return max(started, key=started.__getitem__)


def _names_on(backend: SageMakerBackend, prefix: str) -> set[str]:
    if not prefix.endswith("-") and backend.find(prefix).exists():
        return {prefix}
    listed = (status.name for status in backend.list_jobs(contains=prefix) if status.name.startswith(prefix))
    with tolerating(*DENIED):
        return set(islice(listed, _SHOWN_MATCHES + 1))
    return set()


def list_jobs(account: Account, *, local_only: bool, status: str | None, limit: int) -> list[Status]:
    """The newest first. Where AWS is not set up, the local ones are still listed."""
    jobs = list(LocalBackend(account).list_jobs(status=status))
    if not local_only:
        try:
            jobs += list(islice(SageMakerBackend(account).list_jobs(status=status), min(limit, sys.maxsize)))
        except ServiceError as error:
            if not (jobs or isinstance(error, NotSetUp)):
                raise
            (log.info if isinstance(error, NotSetUp) else log.warning)("SageMaker's jobs are not listed: %s", error)
    return nlargest(limit, jobs, key=lambda each: each.created or 0)
