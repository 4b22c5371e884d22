"""File systems that give no locks."""

import errno
import os

import pytest

fcntl = pytest.importorskip("fcntl")


def without_locks(monkeypatch, folder, number):
    """`flock` fails for the files below `folder`."""
    flock = fcntl.flock

    def refusing(descriptor, operation):
        if any(os.path.samestat(os.fstat(descriptor), path.stat()) for path in folder.rglob("*")):
            raise OSError(number, os.strerror(number))
        return flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", refusing)


@pytest.fixture
def texts(project):
    project.write("texts.csv", "text\nhello")
    source = {"kind": "table", "path": "texts.csv", "texts": {"text": "text"}}
    return project.configure(source=source)


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
@pytest.mark.parametrize(
    ("folder", "setting"), [("store", "`store:`"), ("dagster_home", "DAGSTER_HOME")]
)
def test_a_run_without_file_locks_names_the_cause_and_what_to_move(
    texts, monkeypatch, number, folder, setting
):
    with monkeypatch.context() as patch:
        without_locks(patch, texts / folder, number)
        call = texts.cli("run", "pipeline.yaml")
    assert call.status == 1
    assert f"{texts / folder}" in call.err
    assert f"gives no file locks ({os.strerror(number)})" in call.err
    assert f"Point {setting} at one that does" in call.err
    assert not (texts / "store/manifest").exists()
    assert texts.run()["kept"] == 1


@pytest.mark.parametrize("command", ["gc", "verify"])
def test_a_store_without_file_locks_is_not_cleaned_but_can_be_read(texts, monkeypatch, command):
    texts.run()
    without_locks(monkeypatch, texts / "store", errno.ENOSYS)
    assert "gives no file locks" in texts.cli(command, "pipeline.yaml").err
    assert list(texts.outcomes().values()) == [("kept", "")]
