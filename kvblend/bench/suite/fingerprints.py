"""Digests of all that a saved result depends on, so that an outdated one is never reused."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

import msgspec

from kvblend.chunk import compute_digest
from kvblend.config import Settings

# The source that cannot change a measurement. Any other file, including a new one, can.
_IRRELEVANT_SOURCE = (
    "kvblend/cli/",
    "kvblend/explain/",
    "kvblend/service/",
    "kvblend/warm/",
    "kvblend/clients/defaults.py",
    "kvblend/clients/server.py",
    "kvblend/clients/transport.py",
    # A case's chunks are in host memory when it runs.
    "kvblend/store/tiers/redis",
    "kvblend/store/tiers/s3",
    "kvblend/store/tiers/service",
    # A result's key covers its case, its prompt, the method's options and the settings.
    "kvblend/bench/workloads/",
    "kvblend/bench/cases.py",
    "kvblend/bench/methods.py",
    "kvblend/bench/options.py",
    "kvblend/bench/recall.py",
    "kvblend/bench/run.py",
    "kvblend/bench/trace/",
    "kvblend/bench/intervals.py",
    "kvblend/bench/plot.py",
    "kvblend/bench/prefill_rate.py",
    "kvblend/bench/summary.py",
    "kvblend/bench/table.py",
    "kvblend/bench/suite/summary.py",
    "kvblend/bench/suite/table.py",
    "kvblend_vllm/offline/token_counter.py",
)
# A chunk's key covers its KV, but chunks that other code has cut from a passage would also match.
_CHUNKING_SOURCE = ("kvblend/matching/chunking.py", "kvblend/matching/namespace.py")
_IRRELEVANT_ARGUMENTS = {
    "disable_log_stats",
    "download_dir",
    "gpu_memory_utilization",
    "hf_token",
    "kv_cache_memory_bytes",
    "use_tqdm_on_load",
}
# These change only the rounding of stock's output, but can change a blend or a time.
_SCHEDULING_ARGUMENTS = {"block_size", "enforce_eager", "max_num_batched_tokens", "max_num_seqs"}
_IRRELEVANT_SETTINGS = {"disk_gib", "disk_path", "host_gib", "store_token"}


def compute_source_digest() -> str:
    """Of the installed code that can affect a result, without its comments and docstrings."""
    files = _list_source_files().items()
    return compute_digest(
        {name: _hash_code(path) for name, path in files if not name.startswith(_IRRELEVANT_SOURCE)}
    )


def compute_chunking_digest() -> str:
    files = _list_source_files()
    return compute_digest([_hash_code(files[name]) for name in _CHUNKING_SOURCE])


def compute_stock_digest(model: str, engine: str, engine_arguments: Mapping[str, object]) -> str:
    """Of all that determines stock's output for a request. `engine` is `Driver.description`."""
    arguments = _omit_keys(engine_arguments, _IRRELEVANT_ARGUMENTS | _SCHEDULING_ARGUMENTS)
    return compute_digest(model, sorted(_list_model_files(Path(model))), engine, arguments)


def compute_configuration_digest(
    stock_digest: str, engine_arguments: Mapping[str, object], settings: Settings, source: str
) -> str:
    """Of all that determines a method's result for a case, other than its options."""
    arguments = _omit_keys(engine_arguments, _IRRELEVANT_ARGUMENTS)
    raw_settings = _omit_keys(msgspec.structs.asdict(settings), _IRRELEVANT_SETTINGS)
    return compute_digest(stock_digest, arguments, raw_settings, source)


def _list_source_files() -> dict[str, Path]:
    """By their path from the package's parent. The core may not import the other packages."""
    plugins = [
        entry_points(group="kvblend.engines")["vllm"],
        *entry_points(group="kvblend.attention"),
    ]
    files: dict[str, Path] = {}
    for package in {"kvblend", *(plugin.module.partition(".")[0] for plugin in plugins)}:
        spec = find_spec(package)
        for directory in map(Path, (spec and spec.submodule_search_locations) or ()):
            paths = directory.rglob("*.py")
            files |= {path.relative_to(directory.parent).as_posix(): path for path in paths}
    return files


def _hash_code(path: Path) -> str:
    return _hash_syntax_tree(path.read_bytes())


@cache
def _hash_syntax_tree(source: bytes) -> str:
    # This optimisation level removes docstrings.
    return compute_digest(ast.dump(ast.parse(source, optimize=2)))


def _list_model_files(directory: Path) -> Iterator[tuple[str, int, int]]:
    """The name, size and modification time of each file of a local model. A hub name has none."""
    with suppress(OSError):
        for path in filter(Path.is_file, directory.iterdir()):
            yield path.name, path.stat().st_size, path.stat().st_mtime_ns


def _omit_keys(values: Mapping[str, object], keys: set[str]) -> dict[str, object]:
    return {key: value for key, value in values.items() if key not in keys}
