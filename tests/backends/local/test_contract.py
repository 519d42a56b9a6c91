"""What a host finds when it starts, and what is taken from it when it ends."""

import json
import logging
import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.backends.local.folder import JobFolder
from tests.support.command import launch, launch_json, write_project
from tests.support.docker import leftovers
from tests.support.local_runs import log_of, plain_project, run

pytestmark = pytest.mark.job

LOOKS_AROUND = """
    import json, os, pathlib, sys
    host, model = os.environ["SM_CURRENT_HOST"], pathlib.Path(os.environ["SM_MODEL_DIR"])
    seen = {
        "argv": sys.argv[1:],
        "model": os.listdir(model),
        "env": {name: os.environ[name] for name in ("SM_HOSTS", "STAGE", "OMP_NUM_THREADS", "TRAINING_JOB_NAME")},
        **{name: sorted(os.listdir(os.environ["SM_CHANNEL_" + name.upper()])) for name in ("all", "dealt", "one")},
    }
    (model / f"{host}.json").write_text(json.dumps(seen))
    (model / "clash.txt").write_text(host)
    pathlib.Path(os.environ["SM_OUTPUT_DATA_DIR"], host).write_text("note")
    data = pathlib.Path(os.environ["SM_CHANNEL_ALL"])
    (data / "a").write_text("overwritten")
    (data / "b").unlink()
    print("loss=0.25")
"""
INPUTS = r"""
    inputs: {all: ../data, dealt: {uri: ../data, sharded: true}, one: ../data/c}
    hyperparameters: {title: "it's run 2 (50%)"}
    env: {STAGE: dev}
    metrics: {loss: 'loss=(\S+)'}
"""


def test_each_host_gets_its_own_tree_and_their_artifacts_are_merged(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_HOME", str(tmp_path / 'a "hôme", with: all'))
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    data = tmp_path / "data"
    data.mkdir()
    for name in "abc":
        (data / name).write_text(name)
    spec = plain_project(tmp_path / "mon projet é", LOOKS_AROUND, INPUTS, hosts=2)

    done = launch("local", spec, "--engine", engine, "--json")
    status = json.loads(done.stdout)
    launch("fetch", "last", "-o", tmp_path / "out")

    assert (status["status"], status["metrics"], status["interruptions"]) == ("Completed", {"loss": 0.25}, 0)
    assert f"{engine} engine, 2 x 1" in done.stderr
    assert "algo-2 [rank 1] loss=0.25" in done.stderr
    first, second = (json.loads((tmp_path / f"out/model/algo-{n}.json").read_text()) for n in (1, 2))
    variables = {"SM_HOSTS": '["algo-1","algo-2"]', "STAGE": "dev", "OMP_NUM_THREADS": "3"}
    assert first == {
        "argv": ["--title", "it's run 2 (50%)"],
        "model": [],
        "env": variables | {"TRAINING_JOB_NAME": status["name"]},
        "all": ["a", "b", "c"],
        "dealt": ["a", "c"],
        "one": ["c"],
    }
    assert second == first | {"dealt": ["b"]}
    assert sorted(os.listdir(tmp_path / "out/output")) == ["algo-1", "algo-2"]
    assert "several hosts wrote clash.txt" in done.stderr
    assert {path.name: path.read_text() for path in data.iterdir()} == {"a": "a", "b": "b", "c": "c"}
    assert not JobFolder(status["name"]).scratch.exists()
    assert engine == "process" or not leftovers(status["name"])


def test_large_inputs_are_shown_in_place_and_survive_the_clean_up(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("launcher.backends.local.channels.COPIED_FILES", 2)
    data = tmp_path / "data"
    (data / "deep").mkdir(parents=True)
    for name in ("a", "b", "deep/c"):
        (data / name).write_text(name)
    script = """
        import os, pathlib
        for channel in ("ALL", "DEALT"):
            folder = pathlib.Path(os.environ["SM_CHANNEL_" + channel])
            print(channel, sorted(path.read_text() for path in folder.rglob("*") if path.is_file()))
        print("inode", os.stat(os.environ["SM_CHANNEL_ALL"] + "/a").st_ino)
    """
    inputs = "inputs: {all: ../data, dealt: {uri: ../data, sharded: true}}"
    log = log_of(run(plain_project(tmp_path / "job", script, inputs, hosts=2), engine=engine))

    assert log.count("ALL ['a', 'b', 'deep/c']") == 2
    assert "[rank 0] DEALT ['a', 'deep/c']" in log
    assert "[rank 1] DEALT ['b']" in log
    assert f"inode {(data / 'a').stat().st_ino}" in log
    assert [(data / name).read_text() for name in ("a", "b", "deep/c")] == ["a", "b", "deep/c"]


HYDRA = """
import pathlib, hydra, greeting

@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config):
    text = greeting.greet(pathlib.Path(config.data.root, "name").read_text()) * config.times
    pathlib.Path(config.out, "greeting").write_text(text)

main()
"""
HYDRA_SPEC = """
entrypoint: train.py
distribution: none
argument_style: hydra
requirements: [wheels/greeting-1-py3-none-any.whl, not-installed-anywhere]
inputs: {train: ../data}
hyperparameters: {data.root: "${channel:train}", out: "${model_dir}", times: 2}
"""


def write_wheel(folder):
    folder.mkdir()
    with zipfile.ZipFile(folder / "greeting-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "def greet(name): return f'hello {name};'")
        wheel.writestr("greeting-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
        wheel.writestr("greeting-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.dist-info/RECORD", "")


def test_a_hydra_script_runs_with_a_git_ignored_wheel_and_nothing_is_installed(tmp_path):
    spec = write_project(tmp_path / "job", HYDRA_SPEC, train=HYDRA)
    (spec.parent / "config.yaml").write_text("data: {root: nowhere}\nout: nowhere\ntimes: 1\n")
    (spec.parent / ".gitignore").write_text("wheels/\n")
    write_wheel(spec.parent / "wheels")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/name").write_text("you")

    job = run(spec)

    assert job.status().status == "Completed", log_of(job)
    assert (job.fetch(tmp_path / "out")[0] / "greeting").read_text() == "hello you;hello you;"
    assert "not-installed-anywhere" in log_of(job)
    with pytest.raises(ImportError):
        __import__("greeting")


def test_a_file_that_does_not_ship_is_missed_here_too(tmp_path):
    spec = plain_project(tmp_path, "open('secret.txt')")
    (tmp_path / "secret.txt").write_text("")
    (tmp_path / ".gitignore").write_text("secret.txt\n")

    status = launch_json("local", spec, "--engine", "process", expect=1, cwd=tmp_path)

    assert status["status"] == "Failed"
    assert "FileNotFoundError" in status["failure_reason"]


def test_two_runs_at_once_do_not_meet(engine, tmp_path):
    meeting = tmp_path / "meeting"
    script = f"""
        import os, pathlib, time
        print("in", os.environ["TRAINING_JOB_NAME"])
        while not pathlib.Path(os.environ["SM_MODEL_DIR"], "{meeting.name}").exists():
            time.sleep(0.05)
    """
    spec = plain_project(tmp_path, script, hosts=2)
    waiting = []

    def release_all_at_once(line):
        if "] in " in line.text:
            waiting.append(JobFolder(line.text.split()[-1]).hosts / line.host / "model" / meeting.name)
            for path in waiting if len(waiting) == 4 else ():
                path.touch()

    with ThreadPoolExecutor(2) as pool:
        jobs = pool.map(lambda name: run(spec, f"name={name}", engine=engine, on_line=release_all_at_once), names())
        assert [job.status().status for job in jobs] == ["Completed", "Completed"]


def names():
    return [f"twin-{os.urandom(4).hex()}" for _ in range(2)]


def test_without_docker_auto_takes_processes_and_docker_is_refused(tmp_path, monkeypatch, caplog):
    spec = plain_project(tmp_path / "job", "", "hyperparameters: {saves: /opt/ml/checkpoints}")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/sh").symlink_to(shutil.which("sh"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    with caplog.at_level(logging.INFO):
        assert run(spec, engine="auto").status().status == "Completed"

    assert "Taking the process engine, because there is no `docker` command" in caplog.text
    assert "hyperparameters.saves names /opt/ml, which the process engine keeps elsewhere" in caplog.text
    assert "no `docker` command" in launch("local", spec, "--engine", "docker", expect=3).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a SPEC or --from-job"),
        (["job.yaml", "--from-job", "last"], "either a SPEC or --from-job"),
        (["job.yaml", "--engine", "process", "--exact-image"], "--exact-image runs a container"),
    ],
)
def test_contradictory_flags_are_refused(tmp_path, arguments, message):
    plain_project(tmp_path, "")
    assert message in launch("local", *arguments, expect=2, cwd=tmp_path).stderr
