import pytest

from tests.utils.engines import IS_NATIVE, start_server
from tests.utils.models import SMOL


def pytest_collection_modifyitems(config, items):
    other_environment = "official" if IS_NATIVE else "native"
    deselected = [item for item in items if item.get_closest_marker(other_environment)]
    config.hook.pytest_deselected(items=deselected)
    items[:] = [item for item in items if item not in deselected]
    # These start engines in other processes, which fit best before this one has grown.
    items.sort(key=lambda item: item.name not in ("test_offline_examples", "test_two_replicas"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """With vLLM's defaults on: prefix caching, chunked prefill, batching and compilation."""
    directory = tmp_path_factory.mktemp("server")
    with start_server(SMOL, directory, disk_path=str(directory / "chunks")) as server:
        yield server
