import json
import pickle
import subprocess
import sys
from importlib.metadata import version

import pytest

import launcher
from launcher.errors import SpecError
from launcher.spec.load import respec
from launcher.workflows.prepare import load, validate
from launcher.workflows.scaffold.script import from_script
from tests.support.command import REPOSITORY, launch, launch_json, write_project

SCRIPT = """\
import argparse, os
raise SystemExit("init must not run this")
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=3e-4)
parser.add_argument("-b", "--batch-size", type=int, default=64)
parser.add_argument("--code", default="007")
parser.add_argument("--note", default="it's: ${x} # y")
parser.add_argument("--amp", action="store_true")
parser.add_argument("--seed", required=True)
parser.add_argument("--debug", default=False)
parser.add_argument("--workers", default=4)
parser.add_argument("--steps", type=int, default=1e5)
parser.add_argument("--norm", default="none", choices=["batch", "layer"])
parser.add_argument("--data", default=os.environ["SM_CHANNEL_TRAINING"])
"""


def loaded_by(*arguments):
    code = "import sys, atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); import launcher.__main__"
    return set(subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True).stderr.split())


def test_help_loads_no_heavy_library_and_plan_no_torch(tmp_path):
    assert "typer" in (modules := loaded_by("--help")) and not modules & {"botocore", "torch", "pydantic", "rich"}
    assert "pydantic" in (modules := loaded_by("plan", write_project(tmp_path))) and not modules & {"torch", "tomllib"}


def test_help_cuts_no_summary_short_and_the_version_is_shown():
    assert not any(line.endswith("...") for line in launch("--help").stdout.partition("Commands:")[2].splitlines())
    assert launch("--version").stdout == f"launch {version('launch')}\n"


def test_plan_shows_the_cluster_and_the_files_as_plain_text(tmp_path):
    spec = "entrypoint: train.py\nresources: {instance_type: ml.g5.12xlarge, instance_count: 2, hourly_price: 7}\n"
    path = write_project(
        tmp_path,
        spec + "scaling: {global_batch: 96, device_batch: 8, base_lr: 0.1}",
        **{"[red]a": "", "train": "from launcher import runtime\nruntime.init().scaling"},
    )
    shown = " ".join(launch("plan", path).stdout.split())
    for fact in (
        "2 x ml.g5.12xlarge",
        "world size 8",
        "accumulation 2, 25% idle",
        "rate 0.1",
        "$14.00 an hour",
        "[red]a.py",
    ):
        assert fact in shown
    document = launch_json("plan", path, "--set", "resources.instance_count=3", "--region", "eu-west-1")
    assert document["scaling"] == {"global_batch": 96, "device_batch": 8, "accumulation": 1, "lr": 0.1}
    assert (
        document["world_size"],
        ".eu-west-1." in document["request"]["AlgorithmSpecification"]["TrainingImage"],
    ) == (12, True)


def test_validate_reports_every_file_and_the_local_section(tmp_path):
    good = write_project(tmp_path / "good")
    bad = write_project(tmp_path / "bad", "entrypoint: train.py\nlocal:\n  inputs: {train: nowhere}\n")
    done = launch("validate", bad, good, tmp_path / "absent.yaml", "--json", expect=2)
    assert [problem["where"] for problem in json.loads(done.stdout)["problems"]] == [
        f"{bad}:3",
        f"{tmp_path}/absent.yaml",
    ]
    assert f"{good}: ok" in done.stderr and "Traceback" not in done.stderr


def test_validate_checks_the_rest_of_the_spec_against_the_local_cluster(tmp_path):
    text = "entrypoint: train.py\nscaling: {global_batch: 64}\n"
    with pytest.raises(SpecError, match=r"job.yaml:2: scaling.global_batch: with local: merged in, 64 does not divide"):
        validate(write_project(tmp_path, text + "local: {resources: {instance_count: 3}}"))
    cloud_only = "inputs: {a: {efs: fs-0123456789, path: /a}}\naws: {subnets: [subnet-1], security_groups: [sg-1]}"
    validate(write_project(tmp_path, text + cloud_only))


def test_init_from_a_script_reads_its_options_and_channels(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    notes = launch("init", tmp_path, "--from", tmp_path / "train.py").stderr
    assert "has no value yet for: seed." in notes and f"Put a sample of the data in {tmp_path}/data/training" in notes
    spec = load(tmp_path / "job.yaml", local=True)
    assert spec.hyperparameters == {"lr": 3e-4, "batch-size": 64, "code": "007", "note": "it's: $${x} # y"}
    assert (spec.inputs["training"].uri, spec.distribution) == (str(tmp_path / "data/training"), "none")
    text = (tmp_path / "job.yaml").read_text()
    assert "args: [--amp]" in text and "seed: REQUIRED" in text


def test_init_from_a_script_with_no_default_to_pass_writes_a_valid_spec(tmp_path):
    (tmp_path / "train.py").write_text("import argparse\nargparse.ArgumentParser().add_argument('--tag')")
    assert load(from_script(tmp_path, tmp_path / "train.py")[0]).hyperparameters == {}


def test_init_passes_no_option_that_the_scripts_parser_would_refuse(tmp_path):
    (tmp_path / "train.py").write_text("""\
import argparse, model
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
length = parser.add_mutually_exclusive_group()
length.add_argument("--epochs", type=int, default=1000)
length.add_argument("--steps", type=int, default=9000)
""")
    (tmp_path / "model.py").write_text("""\
if __name__ == "__main__":
    parser.add_argument("--lr", type=float, default=5.0)
    parser.add_argument("--repeats", type=int, default=3)
""")
    assert load(from_script(tmp_path, tmp_path / "train.py")[0]).hyperparameters == {"lr": 0.1}


def test_init_keeps_the_sample_out_of_the_bundle_beside_the_users_own_rules(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / ".launchignore").write_text("notes")
    spec = from_script(tmp_path, tmp_path / "train.py")[0]
    for name in ("notes", "data/training/a"):
        (tmp_path / name).touch()
    assert launch_json("plan", spec)["files"] == [".launchignore", "job.yaml", "train.py"]


def test_init_names_the_script_that_was_meant(tmp_path):
    (tmp_path / "train.py").touch()
    assert "Did you mean train.py?" in launch("init", "--from", "trian.py", cwd=tmp_path, expect=2).stderr
    assert "launch init --from train.py" in launch("init", "train.py", cwd=tmp_path, expect=2).stderr


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "train.py").write_text("mine")
    assert "nothing was written" in launch("init", tmp_path, expect=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.job
def test_the_plain_template_trains_through_the_python_api(tmp_path):
    launch("init", tmp_path, "--template", "plain")
    job = launcher.run_local(tmp_path / "job.yaml", ["resources.instance_count=1"], engine="process")
    assert pickle.loads(pickle.dumps(job)).status() == job.status()
    assert launcher.find_job("last").status().metrics["loss"] < 0.001
    assert (job.fetch(tmp_path / "out")[0] / "model.pt").is_file()
    with pytest.raises(launcher.LaunchError):
        launcher.submit(tmp_path / "absent.yaml")


@pytest.mark.parametrize("overrides", ["name=a", {"name": "a"}])
def test_the_python_api_says_that_overrides_are_a_list(tmp_path, overrides):
    with pytest.raises(launcher.LaunchError, match="must be a list"):
        launcher.run_local(write_project(tmp_path), overrides, engine="process")
    with pytest.raises(launcher.LaunchError, match="must be a list"):
        respec({"entrypoint": "train.py"}, overrides)


def test_the_shell_completes_commands_and_job_names(launch_home, monkeypatch):
    (launch_home / "submitted.jsonl").write_text('{"name": "mnist-1", "region": "x", "profile": null, "time": 1}\n')
    monkeypatch.setenv("_LAUNCH_COMPLETE", "complete_bash")
    for words, expected in (
        ("launch sub", "submit"),
        ("launch logs mn", "mnist-1"),
        ("launch local --from-job m", "mnist-1"),
    ):
        monkeypatch.setenv("COMP_WORDS", words)
        monkeypatch.setenv("COMP_CWORD", str(words.count(" ")))
        assert launch().stdout.split() == [expected]


def test_the_runtime_compiles_as_python_3_10():
    import ast

    for path in [*(REPOSITORY / "launcher/runtime").rglob("*.py"), *(REPOSITORY / "entrypoints").rglob("*.py")]:
        assert ast.parse(path.read_bytes(), str(path), feature_version=(3, 10))
