"""The checks of the role and the inputs. They are cheap enough to run before every submit."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any

from launcher.aws.account import Account
from launcher.aws.errors import AwsError
from launcher.backends.sagemaker.findings import Check, Finding, Severity, run_checks
from launcher.contract.storage import split_s3
from launcher.errors import ServiceError
from launcher.spec.model import JobSpec

SAGEMAKER_SERVICE = "sagemaker.amazonaws.com"
_PATIENCE_SECONDS = 15
# Consoles and sync tools leave empty objects that stand for folders. They sort before the files in them.
_FOLDER_MARKERS = 20

log = logging.getLogger(__name__)


def check_before_submit(account: Account, spec: JobSpec) -> None:
    """Raises if the job is sure to fail. One call for the role and one for each input in S3, all at once."""
    # IAM has more ways to grant trust than this reading knows, so SageMaker has the last word on that.
    role = partial(check_role, account, account.role_arn(spec), untrusted="warning")
    checks: dict[str, Check] = {"role": role, **input_checks(account, spec)}
    problems: dict[str, str] = {}
    for name, finding in run_checks(checks, _PATIENCE_SECONDS).items():
        key = ("aws", "role") if name == "role" else ("inputs", name.removeprefix("input "))
        if finding.state == "warning":
            log.warning("%s", spec.problem(key, f"{finding.message} {finding.remedy}"))
        elif finding.state == "failed" and finding.remedy:
            problems[name] = str(spec.problem(key, f"{finding.message} {finding.remedy}"))
        elif finding.state == "failed":
            # No credentials or no network: every check says the same, and the spec is not at fault.
            raise ServiceError(finding.message)
    if problems:
        raise ServiceError("\n".join(problems.values()))


def check_role(account: Account, arn: str, *, untrusted: Severity) -> Finding:
    """Whether the role exists, and whether SageMaker may assume it."""
    name = arn.rpartition("/")[2]
    try:
        role = account.client("iam").get_role(RoleName=name)["Role"]
    except AwsError as error:
        if error.absent:
            remedy = "Correct it, or create it with the policies that `launch doctor` prints."
            return Finding("failed", f"this account has no role named {name}.", remedy)
        raise
    if role["Arn"] != arn:
        return Finding(
            "failed",
            f"{arn} is not a role of this account.",
            f"Write {role['Arn']}, or use the other account's profile.",
        )
    if not _trusts_sagemaker(role.get("AssumeRolePolicyDocument")):
        remedy = "Give it the trust policy that `launch doctor` prints, with `aws iam update-assume-role-policy`."
        return Finding(untrusted, f"the role {name} does not trust {SAGEMAKER_SERVICE}.", remedy)
    return Finding("ok", f"{arn}, which SageMaker may assume")


def _trusts_sagemaker(policy: Any) -> bool:
    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    effects = set()
    for statement in listed(policy.get("Statement", [])) if isinstance(policy, dict) else []:
        principal = statement.get("Principal", {})
        named = principal == "*" or SAGEMAKER_SERVICE in listed(principal.get("Service"))
        assumes = {"*", "sts:*", "sts:assumerole"} & {action.lower() for action in listed(statement.get("Action", []))}
        if named and assumes and not (statement.get("Effect") == "Deny" and "Condition" in statement):
            effects.add(statement.get("Effect"))
    return effects == {"Allow"}


def input_checks(account: Account, spec: JobSpec) -> dict[str, Check]:
    """One for each input in S3. One that still holds a substitution is left out."""
    return {
        f"input {name}": partial(check_input, account, each.uri, spec.resources.instance_count if each.sharded else 1)
        for name, each in spec.inputs.items()
        if each.uri and each.uri.startswith("s3://") and "${" not in each.uri
    }


def check_input(account: Account, uri: str, shares: int) -> Finding:
    """Whether the prefix has a file for each of the hosts that divide it."""
    bucket, prefix = split_s3(uri)
    try:
        page = account.client("s3").list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=shares + _FOLDER_MARKERS)
    except AwsError as error:
        if error.absent:
            return Finding("failed", f"there is no bucket {bucket}.", "Correct the URI, or upload the data first.")
        raise
    files = sum(not item["Key"].endswith("/") for item in page.get("Contents", []))
    if page.get("IsTruncated") or files >= shares:
        return Finding("ok", uri)
    if not files:
        remedy = "Correct the URI, or upload the data: `aws s3 sync FOLDER URI`. A local path is uploaded for you."
        return Finding("failed", f"{uri} holds no files.", remedy)
    message = f"{uri} is sharded among {shares} hosts, but has files for only {files}."
    return Finding("warning", message, "Split the data into more files, or remove `sharded`.")
