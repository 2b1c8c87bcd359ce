import hollow
import pytest


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Each full-size model's folder, and the bytes of its weights."""
    folders = {name: tmp_path_factory.mktemp(name) for name in hollow.MODELS}
    return {name: (folder, hollow.write(name, folder)) for name, folder in folders.items()}
