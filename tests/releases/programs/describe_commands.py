"""Prints the command line of the launch that this Python imports, as JSON: a name for each fact, and its value."""

import json
import runpy
from enum import EnumType

import typer


def describe(command, path):
    facts = {f"{path} demands": []}
    context = command.context_class(command, **command.context_settings)
    arguments = 0
    for parameter in command.get_params(context):
        names = [*parameter.opts, *parameter.secondary_opts]
        if parameter.param_type_name == "argument":
            arguments += 1
            names = [f"argument {arguments}"]
        if parameter.required:
            facts[f"{path} demands"].append(max(names, key=len))
        for name in names:
            facts |= describe_parameter(parameter, f"{path} {name}")
            facts[f"{path} {name} negates"] = name in parameter.secondary_opts
    for name in command.list_commands(context) if hasattr(command, "list_commands") else ():
        facts |= describe(command.get_command(context, name), f"{path} {name}")
    return facts


def describe_parameter(parameter, path):
    kind, declared = parameter.type_descriptor.annotation, parameter.type_descriptor.parameter_info
    limits = {limit: getattr(declared, limit, None) for limit in ("min", "max", "exists", "case_sensitive")}
    facts = {
        f"{path} repeats": parameter.multiple or parameter.nargs != 1,
        f"{path} demands": [f"{name} {value}" for name, value in limits.items() if str(value) not in ("None", "False")],
    }
    if not parameter.required:
        facts[f"{path} default"] = getattr(parameter.default, "value", parameter.default)
    if isinstance(kind, EnumType):
        return facts | {f"{path} takes {choice.value}": True for choice in kind}
    return facts | {f"{path} takes": str(kind)}


def instead_of_running(app, *_, **__):
    print(json.dumps(describe(typer.main.get_command(app), "launch"), default=str))


# Which module holds the app is private, so it is caught as the command calls it.
typer.Typer.__call__ = instead_of_running
runpy.run_module("launcher", run_name="__main__")
