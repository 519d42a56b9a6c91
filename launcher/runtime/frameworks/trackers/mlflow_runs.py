"""Continues MLflow's runs.

Its server chooses a run's id, so MLFLOW_RUN_ID could be set only by creating a run that the script may never want, in
an experiment that it has yet to name. So the run is looked up by a tag when the script asks to create it.
"""

from __future__ import annotations

import inspect
import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

from launcher.runtime.frameworks.saying import say_once
from launcher.runtime.frameworks.trackers.slots import RunSlot, next_slot
from launcher.runtime.frameworks.trackers.stops import on_stop

_KEY_TAG = "launch.key"
_CHANGED_TAG = "launch.changed."
_NAME_TAG = "mlflow.runName"
# What every MLflow server accepts.
_LONGEST_TAG_NAME, _LONGEST_TAG = 250, 5000


class _Runs:
    """Its public methods stand in for the client's. Each gets the method that it replaces, and then the arguments."""

    def __init__(self) -> None:
        self.continued: set[str] = set()
        self._open: dict[str, Any] = {}  # the client of each run that has not been ended
        self._earlier_params: dict[str, dict[str, str]] = {}
        self._stopped = False

    def create_run(
        self, own: Any, client: Any, experiment_id: Any, start_time: Any = None, tags: Any = None, run_name: Any = None
    ) -> Any:
        with next_slot("mlflow") as slot, _own_randomness():
            if slot:
                tags = {**(tags or {}), "launch.run": slot.run, "launch.job": slot.job, _KEY_TAG: slot.key}
            if slot and (earlier := _find(client, experiment_id, slot)):
                run = _reopen(client, earlier.info.run_id, tags)
                self.continued.add(run.info.run_id)
                self._earlier_params[run.info.run_id] = run.data.params
            else:
                run = own(client, experiment_id, start_time, tags, run_name)
                self._earlier_params[run.info.run_id] = {}
        self._open[run.info.run_id] = client
        return run

    def log_param(self, own: Any, client: Any, run_id: str, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._has_changed(client, run_id, key, value):
            return own(client, run_id, key, value, *args, **kwargs)
        pending = client.set_tag(run_id, *_as_tag(key, value), *args, **kwargs)
        return value if pending is None else pending

    def log_batch(
        self,
        own: Any,
        client: Any,
        run_id: str,
        metrics: Sequence[Any] = (),
        params: Sequence[Any] = (),
        tags: Sequence[Any] = (),
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        from mlflow.entities import RunTag

        kept, tags = [], list(tags)
        for param in params:
            if self._has_changed(client, run_id, param.key, param.value):
                tags.append(RunTag(*_as_tag(param.key, param.value)))
            else:
                kept.append(param)
        return own(client, run_id, metrics, kept, tags, *args, **kwargs)

    def set_terminated(self, own: Any, client: Any, run_id: str, status: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._open.pop(run_id, None)
        # On the way out of a stopped script, MLflow's own handlers say FINISHED or FAILED.
        return own(client, run_id, "KILLED" if self._stopped else status, *args, **kwargs)

    def stop(self) -> None:
        """Ending a run also empties its queue, for which MLflow can no longer start threads at exit."""
        import mlflow

        self._stopped = True
        if (active := mlflow.active_run()) and active.info.run_id not in self._open:
            self._open[active.info.run_id] = mlflow.MlflowClient()
        for run_id, client in list(self._open.items()):
            client.set_terminated(run_id)

    def _has_changed(self, client: Any, run_id: str, key: str, value: Any) -> bool:
        """MLflow refuses another value for a parameter, and with it the whole batch."""
        from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

        if run_id not in self._earlier_params:
            try:
                self._earlier_params[run_id] = client.get_run(run_id).data.params
            except Exception:
                # The script's own call comes next, and decides whether this is fatal.
                self._earlier_params[run_id] = {}
        earlier = self._earlier_params[run_id].get(key)
        if earlier in (None, str(value), str(value)[:MAX_PARAM_VAL_LENGTH]):
            return False
        say_once(f"MLflow keeps the first value of the parameter {key}. The new one is in the tag {_CHANGED_TAG}{key}.")
        return True


_runs = _Runs()


def adapt(module: Any) -> None:
    for name in ("create_run", "log_param", "log_batch", "set_terminated"):
        setattr(module.MlflowClient, name, _around(getattr(module.MlflowClient, name), getattr(_runs, name)))
    on_stop.append(_runs.stop)


def adapt_logger(module: Any) -> None:
    """Lightning's logger ignores MLFLOW_RUN_ID."""

    def init(own: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(own).bind(*args, **kwargs)
        given.arguments["run_id"] = given.arguments.get("run_id") or os.environ.get("MLFLOW_RUN_ID") or None
        own(*given.args, **given.kwargs)

    module.MLFlowLogger.__init__ = _around(module.MLFlowLogger.__init__, init)


def adapt_monitor(module: Any) -> None:
    """The steps of the system metrics count on only in a run that MLflow knows to be an old one."""

    def init(own: Any, monitor: Any, run_id: str, *args: Any, **kwargs: Any) -> None:
        if run_id in _runs.continued and "resume_logging" in kwargs:
            kwargs["resume_logging"] = True
        own(monitor, run_id, *args, **kwargs)

    module.SystemMetricsMonitor.__init__ = _around(module.SystemMetricsMonitor.__init__, init)


def _around(own: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(own)(lambda *args, **kwargs: function(own, *args, **kwargs))


@contextmanager
def _own_randomness() -> Iterator[None]:
    """Without a server, MLflow draws a new run's name from `random`. The script's draws must not depend on that."""
    state = random.getstate()
    random.seed()
    try:
        yield
    finally:
        random.setstate(state)


def _find(client: Any, experiment_id: Any, slot: RunSlot) -> Any:
    import requests

    try:
        # Newest first, and without the deleted ones.
        found = client.search_runs([experiment_id or "0"], f"tags.`{_KEY_TAG}` = '{slot.key}'", max_results=1)
    except Exception as error:
        # Creating the run would fail in the same way, after as many minutes of retries again.
        if isinstance(error.__context__, requests.ConnectionError):
            raise
        say_once(f"Warning: MLflow gets a new run in each attempt, since its runs cannot be searched: {error}")
        return None
    # One that was begun and finished between two steps, as for an evaluation, is not the one that comes next.
    return next((run for run in found if not (slot.late and run.info.status == "FINISHED")), None)


def _reopen(client: Any, run_id: str, tags: dict[str, Any]) -> Any:
    from mlflow.entities import RunTag

    client.update_run(run_id, status="RUNNING")
    # A name often holds the time, and the first one is the run's start.
    client.log_batch(run_id, tags=[RunTag(name, str(value)) for name, value in tags.items() if name != _NAME_TAG])
    run = client.get_run(run_id)
    say_once(f"Continuing the MLflow run {run.info.run_name} ({run_id}).")
    return run


def _as_tag(key: str, value: Any) -> tuple[str, str]:
    return (_CHANGED_TAG + key)[:_LONGEST_TAG_NAME], str(value)[:_LONGEST_TAG]
