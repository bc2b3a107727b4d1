import os
import signal

import pytest

from scripts.random_models import Spec, write_model
from tests.families import FAMILIES

pytest.register_assert_rewrite("tests.helpers")
# A shell's background job ignores SIGINT, and so would each process that a test starts and then interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests wait for a server or for a reading, so one worker more than there are cores ends sooner."""
    return os.cpu_count() + 1


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps tests out of the user's cache, and lets all of xdist's workers share the compiled kernels.

    LLMTOP_TEST_CACHE names a folder that is kept between runs.
    """
    run_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_folder = run_folder.parent  # each worker has a subfolder of the run's
    os.environ["LLMTOP_CACHE"] = os.path.realpath(os.environ.get("LLMTOP_TEST_CACHE") or run_folder / "cache")
    for name in ("LLMTOP_ENGINE", "NO_COLOR", "FORCE_COLOR", "OLLAMA_HOST"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny.gguf", Spec(kind="Q8_0"))


@pytest.fixture
def family(tmp_path):
    return lambda name, **options: write_model(tmp_path / "model.gguf", FAMILIES[name], **options)
