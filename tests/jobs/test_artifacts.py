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


def test_an_archive_that_is_cut_short_is_never_taken_for_a_whole_one(tmp_path):
    whole = archive(*((f"part-{number}", None) for number in range(30))).getvalue()
    for size in range(0, len(whole), 7):
        with pytest.raises(LaunchError, match="damaged"):
            unpack(io.BytesIO(whole[:size]), tmp_path)


def test_a_file_replaces_an_earlier_fetchs_link_and_not_its_target(tmp_path):
    (tmp_path / "best.pt").write_text("best")
    unpack(archive(("last.pt", "best.pt")), tmp_path)
    unpack(archive(("last.pt", None)), tmp_path)
    assert ((tmp_path / "best.pt").read_text(), (tmp_path / "last.pt").read_text()) == ("best", "")
