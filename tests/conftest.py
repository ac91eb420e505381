import pytest

from train.config import machine


def pytest_collection_modifyitems(items):
    has_gpu = machine.visible_devices() and machine.has_transformer_engine()
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and Transformer Engine"))


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    """Runs without a hydra.run.dir land under the working directory."""
    monkeypatch.chdir(tmp_path)
