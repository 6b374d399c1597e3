"""Real servers on loopback, for the tests and the benchmark."""

import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from urllib.parse import quote, urlencode

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.utils.wait import wait_until

KVBLEND_COMMAND = [sys.executable, "-c", "from kvblend.cli import app; app()"]
S3_ACCESS_KEY, S3_SECRET_KEY = "tester", "secret/with+symbols"


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def require_program(name, make_target):
    import pytest

    if not shutil.which(name):
        pytest.skip(f"{name} is not on PATH: run `make {make_target}`")


def responds_to_get(url, ca_bundle=None):
    context = ca_bundle and ssl.create_default_context(cafile=ca_bundle)
    with suppress(OSError), urllib.request.urlopen(url, timeout=5, context=context):
        return True
    return False


class Server:
    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.communicate()

    @contextmanager
    def suspend(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class Redis(Server):
    """Set REDIS_SERVER to test another program, such as valkey-server."""

    def __init__(self, directory, *arguments):
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.admin = redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 0), protocol=2)
        program = os.environ.get("REDIS_SERVER", "redis-server")
        options = ["--bind", "127.0.0.1", "--port", self.port, "--dir", directory, "--save", ""]
        self._command = [program, *map(str, [*options, *arguments])]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._is_ready)

    def _is_ready(self):
        assert self.process.poll() is None, "redis-server did not start"
        with suppress(redis.ConnectionError):
            return self.admin.ping()


@contextmanager
def start_redis_cluster(directory):
    with ExitStack() as stack:
        nodes = []
        for index in range(3):
            bus_port = find_free_port()
            options = ["--cluster-enabled", "yes", "--cluster-port", bus_port]
            node = Redis(directory, *options, "--cluster-config-file", f"node{index}.conf")
            stack.enter_context(node)
            slots = (index * 16384 // 3, (index + 1) * 16384 // 3 - 1)
            node.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.admin.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            for other in nodes:
                other.admin.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus_port)
            nodes.append(node)
        for node in nodes:
            wait_until(lambda node=node: node.admin.cluster("INFO")["cluster_state"] == "ok")
        yield nodes


def make_s3_url(endpoint_url, bucket="bucket", secret_key=S3_SECRET_KEY):
    """With explicit keys and endpoint, the AWS SDK looks for no credentials and no host."""
    credentials = f"{S3_ACCESS_KEY}:{quote(secret_key, safe='')}"
    return f"s3://{credentials}@{bucket}/tests?endpoint_url={endpoint_url}&region=us-east-1"


class S3(Server):
    """MinIO, with one bucket. The methods take object names without the store's prefix."""

    PREFIX = "tests/kvblend-1/"

    def __init__(self, directory, *, has_tls=False):
        require_program("minio", "test-s3")
        self._directory, self._address = directory, f"127.0.0.1:{find_free_port()}"
        self.endpoint_url = f"http{'s' * has_tls}://{self._address}"
        self.ca_bundle = None
        if has_tls:
            (certificate_directory := directory / "certs").mkdir()
            cert, key = create_certificate(directory)
            self.ca_bundle = str(cert.rename(certificate_directory / "public.crt"))
            key.rename(certificate_directory / "private.key")
        self.url = make_s3_url(self.endpoint_url)

    @cached_property
    def admin(self):
        from botocore.session import Session

        session = Session()
        session.set_credentials(S3_ACCESS_KEY, S3_SECRET_KEY)
        return session.create_client(
            "s3", "us-east-1", endpoint_url=self.endpoint_url, verify=self.ca_bundle
        )

    def start(self):
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._directory),
            "MINIO_ROOT_USER": S3_ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": S3_SECRET_KEY,
            **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"),
        }
        command = ["minio", "server", self._directory / "s3", "--address", self._address, "--quiet"]
        command += ["--certs-dir", self._directory / "certs"]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
        wait_until(self._is_ready, timeout=60)
        if not self.admin.list_buckets()["Buckets"]:
            self.admin.create_bucket(Bucket="bucket")

    def list_etags(self, name_prefix=""):
        paginator = self.admin.get_paginator("list_objects_v2")
        return {
            item["Key"].removeprefix(self.PREFIX): item["ETag"]
            for page in paginator.paginate(Bucket="bucket", Prefix=self.PREFIX + name_prefix)
            for item in page.get("Contents", ())
        }

    def read_object(self, name):
        return self.admin.get_object(Bucket="bucket", Key=self.PREFIX + name)["Body"].read()

    def write_object(self, name, data):
        self.admin.put_object(Bucket="bucket", Key=self.PREFIX + name, Body=data)

    def delete_objects(self, name_prefix=""):
        for name in self.list_etags(name_prefix):
            self.admin.delete_object(Bucket="bucket", Key=self.PREFIX + name)

    def _is_ready(self):
        assert self.process.poll() is None, "minio did not start"
        return responds_to_get(f"{self.endpoint_url}/minio/health/cluster", self.ca_bundle)


class Service(Server):
    def __init__(self, directory, *arguments, token=None):
        self.port = 0
        self._command = [
            *KVBLEND_COMMAND,
            "serve",
            "--disk-path",
            *map(str, [directory, *arguments]),
        ]
        self._environment = {
            name: value for name, value in os.environ.items() if not name.startswith("KVBLEND_")
        }
        if token:
            self._environment["KVBLEND_STORE_TOKEN"] = token

    def start(self):
        """After `kill`, it restarts on the same port."""
        command = [*self._command, "--port", str(self.port)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=self._environment
        )
        self.url = self.process.stdout.readline().split()[-1]
        self.port = int(self.url.rpartition(":")[2])


class Prometheus(Server):
    """Scrapes `target_urls` every second, with a bearer token."""

    def __init__(self, directory, target_urls, token):
        self._directory, self._address = directory, f"127.0.0.1:{find_free_port()}"
        self._num_targets = len(target_urls)
        job = {
            "job_name": "kvblend",
            "scrape_interval": "1s",
            "authorization": {"credentials": token},
            "static_configs": [{"targets": [url.removeprefix("http://") for url in target_urls]}],
        }
        (directory / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))

    def start(self):
        command = ["prometheus", f"--web.listen-address={self._address}", "--log.level=error"]
        self.process = subprocess.Popen(command, cwd=self._directory)
        wait_until(lambda: responds_to_get(f"http://{self._address}/-/ready"), timeout=60)

    def call_api(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return json.load(response)["data"]

    def wait_for_scrape(self):
        """Until each target has had a successful scrape that began after this call."""
        query = f"up == 1 and timestamp(up) > {time.time()}"
        wait_until(
            lambda: len(self.call_api("query", query=query)["result"]) == self._num_targets, 60
        )


def create_certificate(directory):
    """A self-signed certificate for 127.0.0.1, and its key."""
    cert, key = directory / "cert.pem", directory / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    return cert, key
