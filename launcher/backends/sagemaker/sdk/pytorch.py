"""The SDK's PyTorch estimator, which also uploads the bundle and gives every job a record of its own."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any

import sagemaker.pytorch
from sagemaker.inputs import TrainingInput
from sagemaker.workflow import utilities
from sagemaker.workflow.execution_variables import ExecutionVariables
from sagemaker.workflow.functions import Join
from sagemaker.workflow.pipeline_context import PipelineSession

from launcher.backends.sagemaker.draft import Draft
from launcher.backends.sagemaker.ownership import Claim, is_whole_bucket
from launcher.backends.sagemaker.sdk.arguments import channels
from launcher.backends.sagemaker.submission import create_job
from launcher.backends.sagemaker.uploads import upload_bundle
from launcher.contract.layout import CHECKPOINT_PREFIX_VARIABLE, HIDDEN_CHANNELS, RECORD_CHANNEL
from launcher.errors import SpecError
from launcher.packaging.bundle import Bundle
from launcher.plan.model import Plan
from launcher.plan.names import job_name as new_name

log = logging.getLogger(__name__)

_UNDER_TOOLKIT = "launcher/runtime/under_toolkit.py"
# None is a choice too: it turns the checkpoints off.
_NOT_SET: Any = ...


class PyTorch(sagemaker.pytorch.PyTorch):
    """One that `attach` made has no spec, and is the SDK's estimator unchanged."""

    inputs: dict[str, TrainingInput]
    checkpoint_s3_uri: Any
    environment: Any
    entry_point: Any
    distribution: Any
    container_entry_point: Any
    model_uri: str | None
    _draft: Draft | None = None
    _fitted: dict[str | None, Plan]

    def adopt(self, draft: Draft, bundle: Bundle, plan: Plan) -> PyTorch:
        """Makes an estimator that was built from the plan stand for its spec."""
        self.inputs = {name: each for name, each in channels(plan).items() if name not in HIDDEN_CHANNELS}
        self._draft, self._bundle, self._fitted = draft, bundle, {}
        self._as_planned = (self.entry_point, self.distribution, self.container_entry_point)
        self._our_checkpoints, self._their_checkpoints = self.checkpoint_s3_uri, _NOT_SET
        return self

    def set_hyperparameters(self, **kwargs: Any) -> None:
        """The SDK's own encodes each value twice, so a script would get a text with its quotes."""
        if self._draft:
            self._hyperparameters.update(kwargs)
        else:
            super().set_hyperparameters(**kwargs)

    def fit(
        self,
        inputs: Any = None,
        wait: bool = True,
        logs: str = "All",
        job_name: str | None = None,
        experiment_config: dict[str, str] | None = None,
    ) -> Any:
        """As the SDK's. The spec's inputs are the default, and those given here replace them by name."""
        if not self._draft:
            return super().fit(inputs, wait, logs, job_name, experiment_config)
        in_pipeline = isinstance(self.sagemaker_session, PipelineSession)
        given = inputs if isinstance(inputs, dict) else {} if inputs is None else {"training": inputs}
        plan, claim = self._stage(self._draft, job_name, for_many_jobs=in_pipeline)
        self._fitted[plan.name] = plan
        every = channels(plan) | self.inputs | given
        start = partial(super().fit, every, wait=False, job_name=plan.name, experiment_config=experiment_config)
        if in_pipeline:
            return start()
        create_job(self._draft.objects, plan, claim, repeatable=False, send=start)
        if wait:
            self.latest_training_job.wait(logs=logs)
        return None

    def _prepare_for_training(self, job_name: str | None = None) -> None:
        """The SDK calls this before it writes a request: from `fit`, and directly for a tuner."""
        if self._draft:
            fitted = self._fitted.get(job_name)
            plan = fitted or self._stage(self._draft, None, for_many_jobs=True)[0]
            self._choose_start(plan, self._draft, can_set_entrypoint=fitted is not None)
            self._choose_prefix(plan, is_tuner=fitted is None)
            self._tell_prefix(plan, is_tuner=fitted is None)
        super()._prepare_for_training(job_name)

    def _choose_prefix(self, plan: Plan, *, is_tuner: bool) -> None:
        if self.checkpoint_s3_uri is not self._our_checkpoints:
            self._their_checkpoints = self.checkpoint_s3_uri
        uri = self._their_checkpoints
        if uri is _NOT_SET:
            uri = _checkpoint_uri(plan, is_tuner=is_tuner) if "CheckpointConfig" in plan.request else None
        elif isinstance(uri, str) and (step := _step_being_compiled()):
            log.warning(
                "step %s keeps each execution's checkpoints in a folder of its own in %s, or one job would resume "
                "another. To share a prefix all the same, give it as a pipeline's parameter.",
                step,
                uri,
            )
            uri = _by_execution(uri, f"{step}/")
        self.checkpoint_s3_uri = self._our_checkpoints = uri

    def _tell_prefix(self, plan: Plan, *, is_tuner: bool) -> None:
        """A host is not told where SageMaker uploads to, and keeps a script's results beside that."""
        others = {name: value for name, value in (self.environment or {}).items() if name != CHECKPOINT_PREFIX_VARIABLE}
        uri = self.checkpoint_s3_uri
        if uri is not None and is_tuner:
            log.warning("all trials get the one checkpoint_s3_uri, where each may resume from another's checkpoints.")
        elif uri is not None and _needs_telling(uri, plan):
            others[CHECKPOINT_PREFIX_VARIABLE] = uri
        self.environment = others or None

    def _choose_start(self, plan: Plan, draft: Draft, *, can_set_entrypoint: bool) -> None:
        if not can_set_entrypoint:
            # A tuner's channels are its caller's. This is the one channel that an estimator can add to them.
            self.model_channel_name, self.model_uri = RECORD_CHANNEL, plan.record_uri
        elif self.model_channel_name == RECORD_CHANNEL:
            self.model_channel_name, self.model_uri = "model", None
        if draft.spec.uses_toolkit:
            return
        start = self._as_planned if can_set_entrypoint else (_UNDER_TOOLKIT, {}, None)
        self.entry_point, self.distribution, self.container_entry_point = start

    def _stage(self, draft: Draft, name: str | None, *, for_many_jobs: bool) -> tuple[Plan, Claim]:
        """Plans under that name, and uploads what the job reads. `for_many_jobs`: one request will start several."""
        spec = draft.spec
        if for_many_jobs and (spec.checkpoints.uri or spec.checkpoints.sync == "direct"):
            message = (
                "would give all jobs of a tuner or pipeline one prefix, where each would resume another. Remove it."
            )
            raise SpecError([spec.problem("checkpoints.uri" if spec.checkpoints.uri else "checkpoints.sync", message)])
        draft = draft.with_context(name=name or new_name(spec.name))
        plan = draft.plan()
        claim = Claim(draft.objects, plan.record)
        if spec.checkpoints.uri:
            claim.check()
        upload_bundle(draft.objects, self._bundle, plan.record.bundle_uri)
        for each in draft.inputs:
            each.upload(draft.objects)
        if for_many_jobs:
            draft.objects.write(plan.record_uri, plan.record.to_json().encode())
        return plan, claim


def _needs_telling(uri: Any, plan: Plan) -> bool:
    """`uri` is a text, or a pipeline's expression."""
    if not (planned := plan.request.get("CheckpointConfig")):
        return False
    return not isinstance(uri, str) or (uri != planned["S3Uri"] and not is_whole_bucket(uri))


def _checkpoint_uri(plan: Plan, *, is_tuner: bool) -> str | Join | None:
    uri = plan.request["CheckpointConfig"]["S3Uri"]
    if is_tuner:
        # All trials would get this one prefix, and AWS does not promise to keep them apart in it.
        if plan.record.settings.spot:
            log.warning("a tuner's trials store no checkpoints, so one that is interrupted starts again.")
        return None
    return _by_execution(uri) if _step_being_compiled() else uri


def _step_being_compiled() -> str | None:
    config = utilities._pipeline_config  # noqa: SLF001 (the SDK's only sign of a pipeline)
    return config.step_name if config else None


def _by_execution(uri: str, below: str = "") -> Join:
    return Join(on="", values=[uri.rstrip("/") + "/", ExecutionVariables.PIPELINE_EXECUTION_ID, f"/{below}"])
