"""Prints the public API of the launch that this Python imports, as JSON: a name for each fact, and its value.

It uses that API to get at what only instances have. Its argument is a spec whose job prints a line and saves a model.
"""

import builtins
import inspect
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

import launcher
from launcher import runtime

# Users get these from a function and never call them, so their constructors are private.
HANDED_OUT = (launcher.Job, runtime.Job, runtime.Step, runtime.Best)
KINDS = (bool, int, float, str, Path, list, Mapping, torch.device, Iterator)
facts = {}


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def describe_call(path, function):
    facts[f"{path}() demands"] = []
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts[f"{path}() takes {parameter.kind.description}"] = True
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            facts[f"{path}({parameter.name}) position"] = place
        if parameter.kind != parameter.POSITIONAL_ONLY:
            facts[f"{path}({parameter.name}) by name"] = True
        if parameter.default is parameter.empty:
            facts[f"{path}() demands"].append(parameter.name)
        else:
            facts[f"{path}({parameter.name}) default"] = repr(parameter.default)


def describe_class(path, cls):
    for base in cls.__mro__:
        if vars(builtins).get(base.__name__) is base:
            facts[f"{path} is a {base.__name__}"] = True
    if cls not in HANDED_OUT and not issubclass(cls, Exception):
        describe_call(path, cls)
    for name in public(cls):
        facts[f"{path}.{name} exists"] = True
        if inspect.isfunction(member := getattr(cls, name)):
            describe_call(f"{path}.{name}", member)


def describe_value(path, value, names=None, depth=3):
    facts[f"{path} exists"] = True
    if kind := next((kind for kind in KINDS if isinstance(value, kind)), None):
        facts[f"{path} is"] = "number" if kind in (int, float) else kind.__name__
        if kind is list and value:
            describe_value(f"{path}[0]", value[0], depth=depth)
    elif inspect.ismethod(value):
        describe_call(path, value)
    elif value is not None and not callable(value) and depth:
        if isinstance(value, tuple):
            facts[f"{path} unpacks to"] = len(value)
        for name in names or public(value):
            describe_value(f"{path}.{name}", getattr(value, name), depth=depth - 1)


def describe_job(path, job):
    facts[f"{path} is a Job"] = isinstance(job, launcher.Job)
    # What a back end's subclass adds is private.
    describe_value(path, job, ["name", *public(launcher.Job)])
    describe_value(f"{path}.wait()", job.wait())
    describe_value(f"{path}.status()", job.status())
    describe_value(f"{path}.stop()", job.stop())
    describe_value(f"{path}.logs()", job.logs())
    describe_value(f"next({path}.logs())", next(job.logs()))
    describe_value(f"{path}.fetch()", job.fetch(job.name))


def describe_client(spec):
    describe_job("run_local()", launcher.run_local(spec, engine="process"))
    describe_job("submit()", launcher.submit(spec))
    facts["find_job() is a Job"] = isinstance(launcher.find_job("last"), launcher.Job)
    for call, argument in ((launcher.find_job, "no-such-job"), (launcher.submit, "no-such-spec.yaml")):
        try:
            call(argument)
        except launcher.LaunchError as error:
            facts[f"{call.__name__}({argument}) raises exit_code"] = int(error.exit_code)


def describe_runtime():
    job = runtime.init(default_scaling={"base_lr": 0.1})
    model = job.wrap(torch.nn.Linear(1, 1))
    best = job.best(model)
    for step in job.loop(torch.ones(4, 1), steps=1):
        for batch in step:
            step.backward(model(batch).mean())
        describe_value("step", step)
    facts["init().scaling.device_batch by default"] = job.scaling.device_batch
    describe_value("init()", job)
    describe_value("best.offer()", best.offer(1.0))
    describe_value("best", best)
    describe_value("init().sum()", job.sum(seen=1))
    describe_value("init().gather()", job.gather(1))
    describe_value("init().save_model()", job.save_model(model))


for module in (launcher, runtime):
    for name in module.__all__:
        thing = getattr(module, name)
        (describe_class if inspect.isclass(thing) else describe_call)(f"{module.__name__}.{name}", thing)
describe_client(sys.argv[1])
describe_runtime()
print(json.dumps(facts))
