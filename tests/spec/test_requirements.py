"""What a spec's requirements, and its script's imports, need shipped."""

import pytest

from launcher.errors import SpecError
from launcher.workflows.prepare import load, prepare
from tests.support.command import write_project

WHEEL = "mine-1-py3-none-any.whl"


@pytest.fixture
def packed(tmp_path):
    for name in ("lib/setup.py", f"my dist/{WHEEL}", "job/dist/old-1.tar.gz"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / "job/.gitignore").write_text("dist/\n")

    def pack(requirements="null"):
        bundle = prepare(load(write_project(tmp_path / "job", f"entrypoint: train.py\nrequirements: {requirements}")))
        files = {file.name: file.content for file in bundle.own_files}
        return bundle.code, files.get(bundle.code.requirements_file, b"").decode().splitlines(), files.keys()

    return pack


def test_the_list_takes_paths_and_options_as_a_file_does(packed, tmp_path):
    (tmp_path / "job/more.txt").write_text("h5py\n")
    code, lines, names = packed("[timm>=1, ../lib, dist/old-1.tar.gz, --pre, -r more.txt, 'a[b]; os_name == \"nt\"']")
    assert code.requirements == ["timm>=1", 'a[b]; os_name == "nt"']
    assert lines == ["./lib", "./dist/old-1.tar.gz", "--pre", "h5py"]
    assert {"lib/setup.py", "dist/old-1.tar.gz"} <= names


@pytest.mark.parametrize(
    ("line", "wheels", "lines"),
    [
        ("../my dist/WHEEL[fast]", [WHEEL], [f"./{WHEEL}[fast]"]),
        ("../my dist/WHEEL ; os_name == 'nt'", [], [f"./{WHEEL} ; os_name == 'nt'"]),
        ("mine @ URL/my%20dist/WHEEL", [WHEEL], []),
    ],
)
def test_a_wheel_ships_and_keeps_its_extras_and_marker(packed, tmp_path, line, wheels, lines):
    line = line.replace("WHEEL", WHEEL).replace("URL", tmp_path.as_uri())
    (tmp_path / "job/requirements.txt").write_text(line)
    code, written, names = packed()
    assert (code.wheels, written, WHEEL in names) == (wheels, lines, True)


@pytest.mark.parametrize("nested", ["my more.txt", "URL/job/my%20more.txt"])
def test_a_file_is_flattened_to_one_requirement_or_option_a_line(packed, tmp_path, nested):
    nested = nested.replace("URL", tmp_path.as_uri())
    (tmp_path / "job/requirements.txt").write_text(f"# mine\n--pre\n\ntimm  # models\n-r {nested}\n")
    (tmp_path / "job/my more.txt").write_text("h5py \\\n--hash=sha256:00\n-r requirements.txt\n")
    assert packed()[1] == ["--pre", "timm", "h5py  --hash=sha256:00"]


def test_a_file_that_powershell_wrote_is_read(packed, tmp_path):
    (tmp_path / "job/requirements.txt").write_bytes("timm==1 \\\r\n--hash=sha256:00\r\nh5py\r\n".encode("utf-16"))
    assert packed()[1] == ["timm==1  --hash=sha256:00", "h5py"]


@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
def test_a_file_is_read_in_the_encoding_that_its_mark_names(packed, tmp_path, mark, encoding):
    (tmp_path / "job/requirements.txt").write_bytes(f"{mark}timm  # modèles\n".encode(encoding))
    assert packed()[1] == ["timm"]


def test_a_file_in_latin_1_is_refused_with_advice(packed, tmp_path):
    (tmp_path / "job/requirements.txt").write_bytes("timm  # modèles\n".encode("latin-1"))
    with pytest.raises(SpecError, match="Save it as UTF-8"):
        packed()


@pytest.mark.parametrize(
    ("requirements", "message"),
    [("[torch=2.9]", "Pin a version with =="), ("[torch>=2,<3]", "cannot read '<3'"), ("[../gone]", "does not exist")],
)
def test_what_pip_would_refuse_in_the_cloud_is_refused_here(packed, requirements, message):
    with pytest.raises(SpecError, match=message):
        packed(requirements)


def test_an_ignored_module_inside_a_package_is_warned_of(tmp_path, caplog):
    spec = write_project(tmp_path, train="from net.data.loader import Loader\nimport net.model")
    (tmp_path / "net/data").mkdir(parents=True)
    (tmp_path / "net/data/loader.py").touch()
    (tmp_path / "net/model.py").touch()
    (tmp_path / ".gitignore").write_text("data/\n")
    prepare(load(spec))
    (warning,) = caplog.messages
    assert "net/data/loader.py is imported, but ignored" in warning
