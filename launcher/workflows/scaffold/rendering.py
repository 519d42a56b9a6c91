"""The text of the spec."""

from collections.abc import Iterator

from launcher.plan.names import base_name
from launcher.workflows.scaffold.draft import Guess, SpecDraft
from launcher.workflows.scaffold.parameters import Interface, Parameter, Way
from launcher.workflows.scaffold.project import UserProject
from launcher.workflows.scaffold.shipping import ignored_but_needed
from launcher.workflows.scaffold.text import Placed, as_yaml, comment, entry, section


def render(
    draft: SpecDraft, project: UserProject, interface: Interface, requirements: list[str], args: list[str]
) -> str:
    """`args` are lines that take the place of those that the parameters would give."""
    resources = ["instance_type: ml.g5.xlarge", "instance_count: 1"]
    # Without `framework` it is not known that the script resumes, and a restart from step 0 pays for all of it twice.
    resources += entry("restarts", 3, "after a crash, the ranks start again on the same hosts") * bool(draft.framework)
    # Only offered, since a spot job has a quota of its own and may have to wait.
    spot = comment("spot: true  # cheaper, and under `framework` an interrupted job goes on from its checkpoint")
    variables = {each.key for each in interface.parameters if each.way is Way.VARIABLE}
    env = draft.env | {key: each for key, each in draft.values.items() if key in variables}
    parts = [
        [line for each in draft.cautions for line in comment(each)],
        [*_code(draft, project), *requirements],
        [*section("resources", resources), *spot * bool(draft.framework)],
        section("inputs", list(_inputs(draft, project))),
        [
            *entry("argument_style", interface.style, interface.reason) * (interface.style != "flags"),
            *section("hyperparameters", list(_hyperparameters(draft, interface))),
        ],
        args or _args(draft, interface),
        section("env", _entries(env)),
        section("local", _local(draft, project)),
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def _entries(choices: dict[str, Guess]) -> list[str]:
    return [line for key, each in choices.items() for line in entry(key, each.value, each.note)]


def _code(draft: SpecDraft, project: UserProject) -> Iterator[str]:
    yield from entry("name", base_name(project.script.stem))
    yield from entry("entrypoint", project.module or project.shown(project.script))
    if project.module or project.source != project.script.parent:
        yield from entry("source", project.shown(project.source), project.reason)
    if ignored := ignored_but_needed(project):
        yield from entry("include", list(map(project.shown, ignored)), "the script needs these, and they are ignored")
    if draft.framework:
        yield from entry("framework", draft.framework)
    yield from entry("distribution", draft.distribution.value, draft.distribution.note)


def _inputs(draft: SpecDraft, project: UserProject) -> Iterator[str]:
    for name, each in draft.channels.items():
        uri = Placed(f"s3://${{bucket}}/datasets/{name}/") if each.is_sample else project.shown(each.path)
        yield from entry(name, uri, each.note)


def _hyperparameters(draft: SpecDraft, interface: Interface) -> Iterator[str]:
    """What was decided comes first, since a large parser would bury it."""
    ways = {each.key: each.way for each in interface.parameters}
    yield from _entries(
        {key: each for key, each in draft.values.items() if ways.get(key) in (None, Way.HYPERPARAMETER)}
    )
    for note in interface.notes:
        yield from comment(note)
    for each in interface.parameters:
        if each.key not in draft.values and each.way is not Way.VARIABLE:
            yield from _as_it_was(each)


def _as_it_was(parameter: Parameter) -> list[str]:
    key = as_yaml(parameter.key)
    if parameter.remark:
        return comment(parameter.remark)
    if parameter.required:
        return comment(f"{key}: REQUIRED by the script")
    if parameter.name in ("local_rank", "rank", "global_rank"):
        return comment(f"{key} differs from process to process, so no value here fits.")
    if parameter.is_live:
        return entry(parameter.key, parameter.default)
    return [f"# {key}:" + ("" if parameter.default is None else f" {as_yaml(parameter.default)}")]


def _args(draft: SpecDraft, interface: Interface) -> list[str]:
    positions = [each for each in interface.parameters if each.way is Way.POSITION]
    last = max((index for index, each in enumerate(positions) if each.key in draft.values), default=-1)
    items: list[object] = []
    notes = []
    # A value that the user must still give keeps its place, so that the later ones keep theirs.
    for each in positions[: last + 1]:
        choice = draft.values.get(each.key, Guess(each.key.upper() if each.default is None else each.default))
        items.append(choice.value)
        notes.append(f"{each.key}: {choice.note}" if choice.note else "")
    for each in interface.parameters:
        if each.key in draft.values and each.way in (Way.SWITCH, Way.FLAG):
            choice = draft.values[each.key]
            items += [each.flag] if each.way is Way.SWITCH else [each.flag, choice.value]
            notes.append(f"{each.flag}: {choice.note}" if choice.note else "")
    return entry("args", items, "; ".join(filter(None, notes))) if items else []


def _local(draft: SpecDraft, project: UserProject) -> list[str]:
    samples = {name: Guess(project.shown(each.path)) for name, each in draft.channels.items() if each.is_sample}
    alone = [*comment(draft.runs_alone_locally), "distribution: none", "resources: {instance_count: 1}"]
    return [
        *alone * bool(draft.runs_alone_locally),
        *section("inputs", _entries(samples)),
        *section("hyperparameters", _entries(draft.local_values)),
    ]
