"""`kvblend doctor`: check the installed packages, a model and the stores, and size a deployment."""

import os
import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from kvblend.cli.common import (
    NO_TIER_MESSAGE,
    ApiKeyOption,
    DiskPathOption,
    RedisUrlOption,
    S3UrlOption,
    SettingsOption,
    StoreUrlOption,
    check_disk_store_exists,
    exit_on_error,
    parse_key_values,
)
from kvblend.errors import ConfigError, KVBlendError
from kvblend.utils import escape_control_characters
from kvblend.warm.line_ends import LineEnds

if TYPE_CHECKING:
    import torch

    from kvblend.blend.attention import Attention, AttentionSpec
    from kvblend.blend.runner import ForwardRunner
    from kvblend.cli.sizing import SizingRequest
    from kvblend.codecs import CodecName
    from kvblend.config import Settings
    from kvblend_transformers.verdict import Verdict

ENGINES_GROUP = "kvblend.engines"
_PACKAGES = (
    "kvblend",
    "torch",
    "vllm",
    "transformers",
    "triton",
    "flash-attn",
    "xformers",
    "redis",
    "botocore",
)
_DOCUMENT_TOKENS = 512


@dataclass(frozen=True)
class _BlendableModel:
    attention_specs: Sequence[AttentionSpec]
    dtype: torch.dtype
    adapter: type[Attention] | None = None  # the one that the self-check selected


def check_installation(
    model: Annotated[
        str | None,
        Option(help="Check the config of this Hugging Face model or directory."),
    ] = None,
    self_check: Annotated[
        bool, Option("--self-check", help="Load the weights of --model, and run the self-check.")
    ] = False,
    max_positions: Annotated[
        int | None, Option(min=64, help="The maximum prompt length, if below the model's.")
    ] = None,
    attention: Annotated[str | None, Option(help="The adapter that must be usable.")] = None,
    disk_path: DiskPathOption = None,
    redis_url: RedisUrlOption = None,
    store_url: StoreUrlOption = None,
    s3_url: S3UrlOption = None,
    raw_settings: SettingsOption = None,
    corpus: Annotated[
        list[Path] | None,
        Option(help="Size the tiers for this source of `kvblend warm`. Repeatable."),
    ] = None,
    field: Annotated[str, Option(help="The key of the text in the corpus's JSON.")] = "text",
    line_ends: Annotated[LineEnds, Option(help="Which forms of a CRLF file count.")] = "both",
    tensor_parallel_size: Annotated[int, Option(min=1, help="That of the engines.")] = 1,
    url: Annotated[
        str | None, Option(help="Measure the prefill rate of this `vllm serve`.")
    ] = None,
    api_key: ApiKeyOption = None,
    prefill_rate: Annotated[
        float | None, Option(min=1, help="The prefill rate in tokens/s, in place of --url.")
    ] = None,
) -> None:
    """Check this installation, a model and the stores, and size them. Exits with 1 on failure."""
    from kvblend.config import Settings, parse_config
    from kvblend.host_memory import get_default_host_gib

    for flag, is_given, required_flag, is_satisfied in [
        ("--self-check", self_check, "--model", model),
        ("--corpus", corpus, "--model", model),
        ("--url", url, "--corpus", corpus),
        ("--prefill-rate", prefill_rate, "--corpus, and no --url", corpus and not url),
        ("--tensor-parallel-size", tensor_parallel_size > 1, "--corpus", corpus),
    ]:
        if is_given and not is_satisfied:
            raise typer.BadParameter(f"it requires {required_flag}", param_hint=flag)
    with exit_on_error():
        tiers = dict(disk_path=disk_path, redis_url=redis_url, store_url=store_url, s3_url=s3_url)
        defaults = {"host_gib": get_default_host_gib(tensor_parallel_size), **tiers}
        settings = parse_config(Settings, defaults | parse_key_values(raw_settings))
    _print_versions()
    device = _detect_device()
    blendable_model = connector = None
    attention = attention or settings.attention
    if model:
        typer.echo(f"Model {model}")
        if connector := _load_connector():
            blendable_model = (
                _run_self_check(connector, model, device, max_positions, attention)
                if self_check
                else _check_config(connector, model, max_positions, settings.codec)
            )
    check_results = [
        blendable_model is not None or not model,
        _check_adapters(blendable_model, device, attention),
        _check_stores(settings, is_sizing=bool(corpus)),
    ]
    if corpus and model and connector:
        from kvblend.cli.sizing import SizingRequest

        request = SizingRequest(
            model=model,
            max_positions=max_positions,
            sources=corpus,
            field=field,
            line_ends=line_ends,
            settings=settings,
            tp_size=tensor_parallel_size,
            url=url,
            api_key=api_key,
            prefill_rate=prefill_rate,
        )
        check_results.append(_size_deployment(request, connector, device))
    if not all(check_results):
        raise typer.Exit(1)


def _size_deployment(request: SizingRequest, connector: Any, device: torch.device) -> bool:
    from kvblend.cli.sizing import SizingReport

    typer.echo("Sizing")
    try:
        return SizingReport(request, connector, device, _print_row).print_rows()
    except KVBlendError as error:
        _print_row("not sized", str(error))
        return False


def _print_row(name: str, text: str) -> None:
    typer.echo(f"  {name:<13} {escape_control_characters(' '.join(text.split()))}")


def _print_versions() -> None:
    from importlib.metadata import PackageNotFoundError, version

    typer.echo("Versions")
    _print_row("python", platform.python_version())
    for package in _PACKAGES:
        try:
            _print_row(package, version(package))
        except PackageNotFoundError:
            _print_row(package, "not installed")


def _detect_device() -> torch.device:
    """Print the visible devices, and return the one to run the checks on."""
    import torch

    typer.echo("Device")
    if not torch.cuda.is_available():
        _print_row("cpu", f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}")
        _print_row("cuda", "no GPU is visible" if torch.version.cuda else "this torch has no CUDA")
        return torch.device("cpu")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        _print_row(
            f"cuda:{index}", f"{gpu.name}, {size}, compute capability {gpu.major}.{gpu.minor}"
        )
    return torch.device("cuda", 0)


def _load_connector() -> Any:
    from importlib.metadata import entry_points

    try:
        return entry_points(group=ENGINES_GROUP)["transformers"].load()
    except (KeyError, ImportError) as error:
        _print_row("connector", f"{error!r}; run `pip install 'kvblend[transformers]'`")
        return None


def _print_blendable(num_layers: int, max_model_len: int | None) -> None:
    positions = f", {max_model_len:,} positions" if max_model_len else ""
    _print_row("can blend", f"{num_layers} layers{positions}")


def _check_config(
    connector: Any, model: str, max_positions: int | None, codec: CodecName
) -> _BlendableModel | None:
    try:
        verdict: Verdict = connector.check.check_config(model, max_positions)
    except KVBlendError as error:
        _print_row("not loaded", str(error))
        return None
    match verdict.status:
        case "can blend":
            _print_blendable(len(verdict.layers), verdict.max_model_len)
        case "unsupported":
            _print_row("unsupported", verdict.reason)
        case "unknown":
            _print_row("unknown", f"{verdict.reason}; the engine's self-check decides")
    if verdict.layers:
        _print_architecture(verdict, codec)
    if verdict.status != "can blend":
        return None
    return _BlendableModel(verdict.attention_specs, verdict.dtype)


def _describe_stored_size(verdict: Verdict, codec: CodecName) -> str:
    from kvblend.codecs import count_memory_bytes, has_token_axis
    from kvblend.store.probe import ChunkFormat

    shapes, itemsize = verdict.get_chunk_shapes(_DOCUMENT_TOKENS), verdict.dtype.itemsize
    num_bytes = count_memory_bytes(shapes, itemsize, "lossless")
    dtype_name = str(verdict.dtype).removeprefix("torch.")
    text = f"{num_bytes / _DOCUMENT_TOKENS:,.0f} bytes per token in {dtype_name}"
    if codec != "lossless":
        record_bytes = ChunkFormat(_DOCUMENT_TOKENS, shapes, verdict.dtype, codec).record_bytes
        text += f", and {record_bytes / _DOCUMENT_TOKENS:,.0f} with the {codec} codec"
    if state_shapes := {name: shapes[name] for name in shapes if not has_token_axis(name)}:
        state_bytes = count_memory_bytes(state_shapes, itemsize, "lossless")
        text += (
            f", for a {_DOCUMENT_TOKENS}-token document: "
            f"{(num_bytes - state_bytes) // _DOCUMENT_TOKENS:,} of {dtype_name} KV per token, "
            f"and {state_bytes // shapes['state'][1]:,} of recurrent state per segment"
        )
    return text


def _print_architecture(verdict: Verdict, codec: CodecName) -> None:
    layer_counts = Counter(layer.kind for layer in verdict.layers).most_common()
    _print_row("layers", ", ".join(f"{count} {kind}" for kind, count in layer_counts))
    try:
        _print_row("stored", _describe_stored_size(verdict, codec))
    except KVBlendError as error:
        _print_row("stored", f"unknown: {error}")
    if verdict.calibration_causes:
        _print_row(
            "calibration",
            f"starts in calibration ({', '.join(verdict.calibration_causes)}): results are exact "
            "until audits find a budget within the preset's KL limit",
        )
    else:
        _print_row("calibration", "not required")


def _run_self_check(
    connector: Any,
    model: str,
    device: torch.device,
    max_positions: int | None,
    attention: str | None,
) -> _BlendableModel | None:
    try:
        runner: ForwardRunner = connector.check_model(model, device, max_positions, attention)
    except KVBlendError as error:
        _print_row("unsupported", str(error))
    except Exception as error:  # loaders and models raise many types, and each must be reported
        _print_row("not loaded", f"{type(error).__name__}: {error}")
    else:
        engine = runner.engine
        num_layers = len(engine.attention_specs) + len(engine.recurrent_specs)
        _print_blendable(num_layers, engine.max_model_len)
        return _BlendableModel(engine.attention_specs, engine.dtype, runner.adapters[0])
    return None


def _check_adapters(
    model: _BlendableModel | None, device: torch.device, requested_name: str | None
) -> bool:
    import torch

    from kvblend.blend.adapter_registry import list_usable_adapters, probe_adapters
    from kvblend.blend.attention import AttentionSpec

    subject = "this model" if model else "a typical model"
    model = model or _BlendableModel([AttentionSpec(32, 8, 128, 128**-0.5)], torch.bfloat16)
    attention_specs, dtype = model.attention_specs, model.dtype
    typer.echo(f"Attention adapters, for {subject} in {dtype}")
    try:
        selected_adapter = (
            model.adapter or list_usable_adapters(requested_name, attention_specs, dtype, device)[0]
        )
        selected_adapter = selected_adapter.variant_of or selected_adapter
        error_message = None
    except KVBlendError as error:
        selected_adapter, error_message = None, str(error)
    for name, probe_result in sorted(probe_adapters(attention_specs, dtype, device).items()):
        if isinstance(probe_result, str):
            _print_row(name, f"not usable: {probe_result}")
        else:
            _print_row(
                name, "usable, and selected" if probe_result is selected_adapter else "usable"
            )
    if error_message:
        _print_row("failed", error_message)
    return error_message is None


def _check_stores(settings: Settings, *, is_sizing: bool) -> bool:
    """A deployment that is being sized may not have used its `disk_path` yet."""
    from msgspec.structs import replace

    from kvblend.store.tiers.factory import check_tiers

    typer.echo("Stores")
    if not settings.has_shared_tier:
        _print_row("not checked", NO_TIER_MESSAGE)
        return True
    errors_by_tier: dict[str, str | None] = {}
    try:
        if settings.disk_path:
            check_disk_store_exists(settings.disk_path)
    except ConfigError as error:
        is_planned = is_sizing and os.path.isdir(os.path.expanduser(settings.disk_path or ""))  # noqa: PTH111, PTH112 (never raises)
        errors_by_tier["disk"] = None if is_planned else str(error)
        settings = replace(settings, disk_path=None)
    try:
        errors_by_tier |= check_tiers(settings)
    except KVBlendError as error:
        errors_by_tier["settings"] = str(error)
    for name, error_message in errors_by_tier.items():
        _print_row(name, "reachable" if error_message is None else f"failed: {error_message}")
    return all(error_message is None for error_message in errors_by_tier.values())
