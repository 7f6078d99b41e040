import pytest

from tests.formats.support import Files


@pytest.fixture
def yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Files(tmp_path, "task.yaml")


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Files(tmp_path, "train.sh")
