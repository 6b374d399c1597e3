from contextlib import ExitStack, closing

import pytest

from kvblend.config import Settings
from kvblend.store import catalog
from kvblend.store.catalog import Catalog
from kvblend.store.documents.types import DocumentSelector
from kvblend.store.sync import deletions
from kvblend.store.tiered_store import TieredStore
from kvblend.store.tiers import service as service_tier
from kvblend.store.tiers.factory import open_tiers
from kvblend.store.tiers.shared import ChunkFilter
from tests.store.helpers import S3_KIND
from tests.utils.samples import CPU, MODEL
from tests.utils.servers import S3, Redis, Service, start_redis_cluster


@pytest.fixture(autouse=True)
def short_poll_interval(monkeypatch):
    for module in (catalog, deletions):
        monkeypatch.setattr(module, "POLL_INTERVAL_SECONDS", 0.05)


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with start_redis_cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as server:
        yield server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def close_after_test():
    """A function that returns its argument, and closes it when the test ends."""
    with ExitStack() as stack:
        yield lambda resource: stack.enter_context(closing(resource))


@pytest.fixture
def make_empty_tier_settings(request, tmp_path, monkeypatch):
    """A function that clears the shared tier of type `kind`, and returns its settings."""

    def make_settings(kind):
        if kind == "disk":
            return {"disk_path": str(tmp_path / "store")}
        if kind == "s3":
            server = request.getfixturevalue("s3_server")
            server.delete_objects()
            return {"s3_url": server.url}
        if kind == "remote service":  # the client cannot read its files
            monkeypatch.setattr(service_tier, "is_loopback", lambda host: False)
        if kind.endswith("service"):
            settings = {"store_url": request.getfixturevalue("service").url}
            with closing(open_tiers(Settings(**settings))[0]) as tier:
                tier.remove([entry.key for entry in tier.select(ChunkFilter())])
                if tier.documents.select(DocumentSelector()):
                    tier.documents.delete([DocumentSelector()])
            return settings
        servers = request.getfixturevalue("cluster" if kind == "cluster" else "redis_server")
        nodes = servers if kind == "cluster" else [servers]
        for node in nodes:
            node.admin.flushall()
        return {"redis_url": nodes[0].url}

    return make_settings


@pytest.fixture(params=["disk", "redis", "cluster", "service", "remote service", S3_KIND])
def shared_tier_settings(request, make_empty_tier_settings):
    return make_empty_tier_settings(request.param)


@pytest.fixture
def open_tier(close_after_test):
    return lambda **settings: close_after_test(open_tiers(Settings(**settings))[0])


@pytest.fixture
def open_store(close_after_test):
    return lambda **settings: close_after_test(TieredStore(Settings(**settings), CPU))


@pytest.fixture
def open_catalog(close_after_test):
    return lambda **settings: close_after_test(Catalog(Settings(**settings), [MODEL]))
