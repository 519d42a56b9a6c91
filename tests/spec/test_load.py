import json

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from launcher.contract.placeholders import map_leaves
from launcher.errors import SpecError
from launcher.spec.document import parse
from launcher.spec.load import load_spec, respec
from launcher.spec.schema import json_schema
from launcher.spec.substitute import resolve
from launcher.workflows.prepare import load
from tests.support.command import REPOSITORY, write_project


@pytest.fixture
def problems_of(spec_of, tmp_path):
    def read(*arguments, **options):
        with pytest.raises(SpecError) as raised:
            spec_of(*arguments, **options)
        return [str(problem).replace(f"{tmp_path}/", "") for problem in raised.value.problems]

    return read


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3e-4", 0.0003),
        ("no", "no"),
        ("on", "on"),
        ("False", False),
        ("010", 10),
        ("0x1F", 31),
        ("1:30", "1:30"),
        ("1_000", "1_000"),
        ("2026-12-25", "2026-12-25"),
        ('"007"', "007"),
        ("null", None),
        ("-.inf", float("-inf")),
        ("[8, 4]", [8, 4]),
        ("{kind: cos, floor: null}", {"kind": "cos", "floor": None}),
    ],
)
def test_scalars_follow_yaml_1_2_in_the_file_and_in_set(spec_of, text, value):
    found = spec_of(f"hyperparameters:\n  a: {text}\n", f"hyperparameters.b={text}").hyperparameters
    assert repr(found) == repr({"a": value, "b": value})


def test_versions_arguments_and_variables_keep_their_text(spec_of):
    spec = spec_of("image: {pytorch: 2.10}\nargs: [1.10, 007, True]\nenv: {A: 1e3}\n", "env.B=0.50")
    assert (spec.image.pytorch, spec.args, spec.env) == ("2.10", ["1.10", "007", "True"], {"A": "1e3", "B": "0.50"})


def test_set_takes_its_value_verbatim_and_a_quoted_key_whole(spec_of):
    spec = spec_of("", "hyperparameters.title=a: b # it's 50%", 'hyperparameters."model.dim"=8', "hyperparameters.e=")
    assert spec.hyperparameters == {"title": "a: b # it's 50%", "model.dim": 8, "e": ""}


def test_precedence_is_set_then_local_then_spec_then_variables_then_config(spec_of, launch_home, monkeypatch):
    (launch_home / "config.yaml").write_text("aws: {role: config, bucket: config, region: eu-west-1}\n")
    assert spec_of("").aws.role == "config"
    monkeypatch.setenv("LAUNCH_ROLE", "variable")
    assert spec_of("").aws.role == "variable"
    text = "aws: {role: spec}\nlocal: {aws: {role: local}}\n"
    assert spec_of(text).aws.role == "spec"
    assert spec_of(text, local=True).aws.role == "local"
    last = spec_of(text, "aws.role=set", local=True).aws
    assert (last.role, last.bucket, last.region) == ("set", "config", "eu-west-1")


def test_null_removes_a_key_except_in_hyperparameters(spec_of):
    spec = spec_of(
        "spot: true\nenv: {A: b}\nhyperparameters: {cap: 3}\n", "spot=null", "env.A=null", "hyperparameters.cap=null"
    )
    assert (spec.spot, spec.env, spec.hyperparameters) == (None, {}, {"cap": None})


def test_a_mapping_refines_an_input_and_another_source_replaces_it(spec_of, tmp_path):
    refined = spec_of("inputs: {train: 's3://data/x/'}\n", "inputs.train.mode=FastFile").inputs["train"]
    assert (refined.uri, refined.mode) == ("s3://data/x/", "FastFile")
    text = "inputs: {train: {fsx: fs-0123456789, path: /x}}\nlocal: {inputs: {train: {uri: .}}}\n"
    assert spec_of(text, local=True).inputs["train"].uri == str(tmp_path)


def test_a_new_place_for_an_input_keeps_it_sharded(spec_of, problems_of, tmp_path):
    text = "inputs: {train: {uri: 's3://data/x/', sharded: true}}\nlocal: {inputs: {train: PLACE}}\n"
    moved = spec_of(text.replace("PLACE", "."), local=True).inputs["train"]
    assert (moved.uri, moved.sharded) == (str(tmp_path), True)
    assert problems_of(text, local=True)[0].startswith("job.yaml:3: local.inputs.train: no such file")


def test_a_path_in_set_is_relative_to_where_it_was_typed(spec_of, tmp_path, monkeypatch):
    (tmp_path / "elsewhere/data").mkdir(parents=True)
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    inputs = spec_of("inputs: {a: data}\n", "inputs.b=data").inputs
    assert (inputs["a"].uri, inputs["b"].uri) == (str(tmp_path / "data"), str(tmp_path / "elsewhere/data"))


def test_every_problem_is_reported_at_once_with_its_line_and_a_suggestion(problems_of):
    text = """\
resources:
  instance_typ: ml.p4d.24xlarge
  instance_count: 2
scaling:
  global_batch: 100
distribution: dpp
instance_count: 3
inputs: {train: dta}
hyperparameters: {out: "${modle_dir}"}
local:
  scalling: {}
"""
    found = problems_of(text, "checkpoints.every=200")
    assert found[:3] == [
        "job.yaml:3: resources.instance_typ: unknown key. Did you mean instance_type?",
        "job.yaml:6: scaling.global_batch: 100 does not divide among 16 processes. 96 and 112 do.",
        'job.yaml:7: distribution: must be ddp, none, smddp or smp, not "dpp".',
    ]
    assert "job.yaml:8: instance_count: unknown key. Did you mean resources.instance_count?" in found[3]
    assert found[4].startswith("job.yaml:9: inputs.train: no such file or folder")
    assert "Did you mean model_dir?" in found[5]
    assert found[6] == "job.yaml:12: local.scalling: unknown key. Did you mean scaling?"
    assert found[7:] == ['--set: checkpoints.every: 200 could be steps or seconds. Write "200 steps" or 200s.']


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\nname: b\n", "job.yaml:3: name: set twice; also on line 2"),
        ("resources:\n\tinstance_count: 2\n", "job.yaml:3: not valid YAML: found character '\\t'"),
        ("inputs: {a: s3://${bucket}/x}\n", "needs quotes"),
        ("resources:\n\xa0\xa0instance_count: 2\n", "job.yaml:3: this line has a non-breaking space"),
        ("hyperparameters:\n  lr: \xa00.1\n", "job.yaml:3: this line has a non-breaking space"),
        ("name:\xa0a\nspot: true\n", "non-breaking space"),
        ("```\n", "Remove the Markdown fence"),
        ("---\nname: b\n", "job.yaml:2: a second YAML document"),
        ("name: !!python/object:os.system x\n", "tag"),
        ("resources: {instance_count: two}\n", 'must be a whole number, not "two"'),
        ("resources: {restarts: 101}\n", "must be at most 100, not 101."),
        ("resources: {restarts: -1}\n", "must be at least 0, not -1."),
        ("resources: {instance_count: true}\n", "must be a whole number, not true"),
        ("resources: {max_run: 12 parsecs}\n", "is not a duration"),
        ("resources: {fallback: [{instance_cont: 2}]}\n", "resources.fallback[0].instance_cont: unknown key. Did you"),
        ("resources: 3\n", "must be a mapping"),
        ('source: "runs\\01/a"\n', "job.yaml:2: \\0 is a NUL"),
        ('name: "\\UFFFFFFFF"\n', "names no character"),
        ("metrics: {a: '(a{99999999999999999999})'}\n", "not a regular expression"),
        ("spot: yes\n", "Write true, false"),
        ("args: --amp\n", "must be a list"),
        ("args: [a, [b]]\n", "args[1]: must be text"),
        ("env: {1A: b}\n", "a variable's name"),
        ("metrics: {loss: 'loss=\\S+'}\n", "needs a group"),
        ("name: ${env:UNSET_FOR_SURE}\n", "the variable UNSET_FOR_SURE is not set"),
        ("name: ${model_dir}\n", "known only in the container"),
        ("args: ['${channel:train}']\n", "names no input"),
        ("args: ['${scaling.lr}']\n", "has no value with this spec's scaling section. Set scaling.base_lr."),
        ("version: 2\n", "Upgrade launch"),
        ("local: 3\n", "local: must be a mapping"),
    ],
)
def test_a_mistake_gets_one_message_that_names_it(problems_of, text, message):
    (problem,) = problems_of(text)
    assert message in problem


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 1_000_001, "at most 1 MB"),
        ("a: " + "[" * 100_000, "nested more than"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)), "too large"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]\n", "too large"),
        ("a: &a [*a]\n", "no finished anchor"),
    ],
    ids=["size", "depth", "aliases", "aliased text", "cycle"],
)
def test_a_spec_that_explodes_is_refused(problems_of, text, message):
    assert message in problems_of(text)[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spec_saved_on_windows_in_an_odd_folder_reads_the_same(tmp_path, encoding):
    path = write_project(tmp_path / "mes données (2)" / "src").parent.parent / "job.yaml"
    path.write_bytes("entrypoint: src\\train.py\r\nhyperparameters:\r\n  city: Zürich\r\n".encode(encoding))
    spec = load(path)
    assert (spec.entrypoint, spec.hyperparameters) == (str(path.parent / "src/train.py"), {"city": "Zürich"})


def test_a_legacy_encoding_is_named_with_its_line(tmp_path):
    (path := write_project(tmp_path)).write_bytes("entrypoint: train.py\nname: Zürich\n".encode("cp1252"))
    with pytest.raises(SpecError, match=r"job.yaml:2: not UTF-8"):
        load(path)


def test_an_empty_name_is_the_files_stem(tmp_path):
    assert load(write_project(tmp_path, "entrypoint: train.py\nname:\n").rename(tmp_path / "mine.yaml")).name == "mine"


def test_anchors_and_merge_keys_work(spec_of):
    spec = spec_of("hyperparameters:\n  a: &base {x: 1, y: 2}\n  b: {y: 3, <<: *base}\n")
    assert spec.hyperparameters["b"] == {"x": 1, "y": 3}


def test_a_variable_is_typed_and_never_substituted_twice(spec_of, monkeypatch):
    monkeypatch.setenv("HOSTS", "3")
    monkeypatch.setenv("NOTE", "${secret:x}")
    spec = spec_of("resources:\n  instance_count: ${env:HOSTS}\nargs: ['${env:NOTE}', '${bucket}', '$${bucket}']\n")
    resolved = resolve(spec, {"bucket": "mine"}.__getitem__)
    assert (resolved.resources.instance_count, resolved.args) == (3, ["$${secret:x}", "mine", "$${bucket}"])


def test_a_local_run_looks_nothing_up_for_cloud_settings(spec_of):
    text = "aws:\n  role: ${secret:team#role}\n  kms_key: ${env:UNSET}\ncheckpoints:\n  uri: s3://${bucket}/runs/\n"
    assert resolve(spec_of(text, local=True), {}.__getitem__).checkpoints.uri is None


def test_a_stored_spec_opens_whole_without_its_files(spec_of, tmp_path):
    spec = spec_of("spot: {max_wait: 2d}\nhyperparameters: {a: null, b: '1'}\nimage: {pytorch: 2.10}\n")
    stored = json.loads(json.dumps(spec.to_dict()))
    (tmp_path / "train.py").unlink()
    assert respec(stored).to_dict() == spec.to_dict()
    assert respec(stored, ["resources.instance_count=3"]).resources.instance_count == 3


_TEXTS = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"], exclude_characters="\xa0<"), max_size=8)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXTS, inner, max_size=3),
    max_leaves=8,
)


@given(_VALUES)
def test_json_reads_back_as_itself(value):
    tree = parse(json.dumps({"a": value}, ensure_ascii=False), "x").value
    assert map_leaves(tree, lambda path, text: getattr(text, "typed", lambda: text)()) == {"a": value}


def test_no_value_under_any_key_gives_a_traceback(tmp_path):
    path = write_project(tmp_path)
    schema = json_schema()
    keys = [*schema["properties"], "inputs.a", "inputs.a.uri", "env.A", "local.aws", "aws.request.ResourceConfig"]
    for name in ("image", "resources", "spot", "scaling", "checkpoints", "aws"):
        keys += [f"{name}.{key}" for key in schema["$defs"][name.title()]["properties"]]
    refused = 0
    for key in keys:
        for value in ("", "0", "1e400", "x", "true", "[x]", "[{x: 1}]", "[null]", "{x: [1]}", "${env:UNSET}"):
            try:
                load(path, [f"{key}={value}"], local=value.startswith("$"))
            except SpecError as error:
                assert error.problems
                refused += 1
    assert refused > 5 * len(keys)


@pytest.mark.parametrize("path", sorted((REPOSITORY / "job_specs").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_shipped_spec_is_valid_for_launch_and_for_editors(path):
    assert load(path).entrypoint == load_spec(path, local=True).entrypoint
    document = map_leaves(parse(path.read_bytes(), "x").value, lambda _, text: getattr(text, "typed", lambda: text)())
    jsonschema.validate(document, json_schema())


def test_the_schema_refuses_an_unknown_key():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load("entrypoint: a.py\nresources: {instance_typ: x}"), json_schema())


def test_a_set_without_its_section_names_the_whole_key(problems_of):
    assert problems_of("hyperparameters: {lr: 1}", "lr=2", "base_lr=2") == [
        "--set: lr: unknown key. Did you mean hyperparameters.lr?",
        "--set: base_lr: unknown key. Did you mean scaling.base_lr?",
    ]


@pytest.mark.parametrize(("typed", "hint"), [("job.yml", "job.yaml?"), ("", "job.yaml?"), ("train.py", "init --from")])
def test_a_path_that_is_no_spec_points_to_the_spec(tmp_path, typed, hint):
    write_project(tmp_path)
    with pytest.raises(SpecError) as raised:
        load_spec(tmp_path / typed)
    assert hint in str(raised.value)
