"""A plan as a person reads it. A line says only what will happen."""

import json
from dataclasses import asdict
from typing import Any

from launcher.backends.local.hardware import visible_gpus
from launcher.cli.render import facts
from launcher.cli.terminal import show, show_json, table
from launcher.contract.scaling import idle_share
from launcher.packaging.bundle import Bundle
from launcher.packaging.uptake import Uptake
from launcher.plan.model import Plan
from launcher.spec.origins import WrittenValue
from launcher.units import dollars, format_duration, format_size

_SHOWN_FILES = 40
_IF_USED = ", if the script uses it"


def _document(made: Plan, bundle: Bundle) -> dict[str, Any]:
    return {
        "name": made.name,
        "hosts": made.hosts,
        "world_size": made.world_size,
        "scaling": asdict(made.scaling),
        "cost": asdict(made.cost),
        "bundle": made.record.code.sha256,
        "files": [file.name for file in bundle.own_files],
        "warnings": made.warnings,
        "request": made.request,
    }


def show_plan(
    made: Plan, bundle: Bundle, as_json: bool, *, keyed: bool = False, written: list[WrittenValue] | None = None
) -> None:
    """`keyed` says that an idempotency key fixes the job's name. `written` adds where the values were set."""
    if as_json:
        origins = {each.key: {"value": each.value, "where": each.where} for each in written or ()}
        show_json(_document(made, bundle) | ({"origins": origins} if written else {}))
        return
    show(facts(_rows(made, Uptake.of(made.record.spec, bundle.script), keyed)))
    files = bundle.own_files
    total = format_size(sum(file.size for file in files))
    show(f"\n{len(files):,} file{'s' * (len(files) != 1)}, {total}, and launch's runtime:")
    largest = sorted(sorted(files, key=lambda file: -file.size)[:_SHOWN_FILES])
    show(table((f"  {file.name}", format_size(file.size)) for file in largest))
    if len(files) > _SHOWN_FILES:
        show(f"  and {len(files) - _SHOWN_FILES:,} smaller ones; --json lists all")
    if written:
        rows = [(each.key, each.where, json.dumps(each.value, ensure_ascii=False)) for each in written]
        show(f"\n{table([('KEY', 'SET AT', 'VALUE'), *rows])}\nEvery other key has its default.")


def _rows(made: Plan, uptake: Uptake, keyed: bool) -> dict[str, object]:
    resources = made.request["ResourceConfig"]
    is_local = made.record_uri.startswith("file://")
    capacity = resources.get("InstancePreferences") or [resources]
    hosts = ", else ".join(f"{each['InstanceCount']} x {each['InstanceType']}" for each in capacity)
    fallbacks = len(made.record.spec["resources"]["fallback"]) + 1 - len(capacity)
    repository, unbuilt, _ = made.record.image.partition(f"@sha256:{'0' * 64}")
    return {
        "job": made.name + ("" if keyed else " (each start gets a suffix of its own)"),
        "hosts": f"{made.hosts} on this machine" if is_local else hosts + ", spot" * made.record.settings.spot,
        "fallback": fallbacks and f"{fallbacks} more, tried by `submit --wait` or `launch wait`",
        "world size": _world_size(made, is_local),
        "module": made.record.code.module,
        "project": _project(made),
        "framework": made.record.settings.framework,
        "batch": _framework_batch(made) if made.record.settings.framework else _batch(made, uptake),
        "learning rate": _learning_rate(made, uptake),
        "image": not is_local and (f"built by `submit`, and pushed to {repository}" if unbuilt else made.record.image),
        "checkpoints": _checkpoints(made, uptake),
        "time limit": format_duration(made.request["StoppingCondition"]["MaxRuntimeInSeconds"]),
        "cost": not is_local and _cost(made),
    }


def _project(made: Plan) -> str | None:
    if not (project := made.record.code.project):
        return None
    extras = f", with the extras {', '.join(project.extras)}" * bool(project.extras)
    return f"{'the source' if project.folder == '.' else project.folder} is built and installed{extras}"


def _not_given(key: str, value: object) -> str:
    return f"it is not given ${{scaling.{key}}}, which is {value}"


def _learning_rate(made: Plan, uptake: Uptake) -> str | None:
    lr, given = made.scaling.lr, made.record.settings.scaling
    if not lr:
        if made.record.settings.framework and given.get("rule", "none") != "none":
            return f"{given['base_lr']:g} at a batch of {given['base_batch']}, scaled to the script's ({given['rule']})"
        return None
    if uptake.certain and not uptake.lr:
        return f"the script's own: {_not_given('lr', f'{lr:g}')}"
    return f"{lr:g}" + _IF_USED * (not uptake.lr)


def _world_size(made: Plan, is_local: bool) -> str:
    settings = made.record.settings
    if not made.world_size:
        return "unknown"
    text = f"{made.world_size} ({made.hosts} x {made.processes_per_host} processes)"
    if settings.distribution == "none":
        return text + ", which `distribution: none` leaves to the script to join" * (made.hosts > 1)
    by_gpus = is_local and settings.processes_per_host is None and len(visible_gpus()) >= 2 * made.hosts
    return text + ", or one for each GPU where the engine can use them" * by_gpus


def _batch(made: Plan, uptake: Uptake) -> str | None:
    scaling = made.scaling
    if not (scaling.global_batch or scaling.device_batch):
        return None
    if uptake.certain and not uptake.batch:
        key = "device_batch" if scaling.device_batch else "global_batch"
        return f"the script's own: {_not_given(key, getattr(scaling, key))}"
    micro = f"{scaling.device_batch or '?'} per micro-batch"
    accumulates = scaling.accumulation == 1 or uptake.accumulation
    if uptake.certain and not accumulates:
        return f"{micro}, and the script's own accumulation: {_not_given('accumulation', scaling.accumulation)}"
    idle = idle_share(scaling, made.world_size) if made.world_size else 0
    text = f"{scaling.global_batch or '?'} global, {micro}, accumulation {scaling.accumulation}"
    return text + (f", {idle:.0%} idle" if idle else "") + _IF_USED * (not (uptake.batch and accumulates))


def _framework_batch(made: Plan) -> str | None:
    scaling = made.scaling
    if not scaling.device_batch:
        own = "in micro-batches of the script's own size, or the next smaller that divides it"
        return f"{scaling.global_batch} global, {own}" if scaling.global_batch else None
    if not scaling.global_batch:
        return f"{scaling.device_batch} per micro-batch, with the script's own accumulation"
    idle = idle_share(scaling, made.world_size) if made.world_size else 0
    text = f"{scaling.global_batch} global, {scaling.device_batch} per micro-batch"
    return f"{text}, accumulation {scaling.accumulation or '?'}" + (f", {idle:.0%} idle" if idle else "")


def _checkpoints(made: Plan, uptake: Uptake) -> str:
    settings = made.record.settings.checkpoints
    if uptake.certain and not uptake.schedule:
        return f"{settings.uri} ({settings.sync}, only what the script saves by itself)"
    every = f"{settings.every_steps} steps" if settings.every_steps else format_duration(settings.every_seconds or 0)
    every = "at an interval that the job chooses" if settings.auto else f"every {every}"
    condition = "" if uptake.schedule else " if the script uses job.loop with state"
    return f"{settings.uri} ({settings.sync}, {every}{condition})"


def _cost(made: Plan) -> str:
    if not made.cost.hourly:
        return "unknown (`launch doctor SPEC` looks prices up; or set resources.hourly_price)"
    worst = f"at most {dollars(made.cost.worst_case)}" if made.cost.worst_case else "and a fallback's price is unknown"
    return f"{dollars(made.cost.hourly)} an hour on demand, {worst}"
