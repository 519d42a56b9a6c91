import io
import tarfile

import pytest

from launcher.errors import LaunchError
from launcher.jobs.artifacts import unpack


def archive(*members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as tar:
        for name, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = (tarfile.SYMTYPE, link) if link else (tarfile.REGTYPE, "")
            tar.addfile(member)
    return io.BytesIO(data.getvalue())


@pytest.mark.parametrize(
    "members", [[("../escaped", None)], [("up", ".."), ("up/escaped", None)], [("last", "/opt/ml/checkpoints")]]
)
def test_unpacking_never_writes_outside_its_folder(tmp_path, members, caplog):
    unpack(archive(*members, ("model.pt", None)), tmp_path / "model")
    assert f"not unpacked: {members[0][0]!r}" in caplog.text
    assert (tmp_path / "model/model.pt").exists()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_an_absolute_name_lands_inside(tmp_path):
    unpack(archive((f"{tmp_path}/escaped", None)), tmp_path / "model")
    assert not (tmp_path / "escaped").exists() and list((tmp_path / "model").rglob("escaped"))


def test_a_damaged_archive_is_named(tmp_path):
    with pytest.raises(LaunchError, match="damaged"):
        unpack(io.BytesIO(b"not an archive"), tmp_path)
