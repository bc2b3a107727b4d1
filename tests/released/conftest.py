import pytest

from scripts.freeze_release import write_inputs


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """A folder with the models and the sound that the stored commands name."""
    folder = tmp_path_factory.mktemp("released")
    write_inputs(folder)
    return folder
