"""The settings of an engine and the options of a request. Field names are public JSON keys."""

from typing import Annotated, Literal

import msgspec

from kvblend.codecs import CodecName
from kvblend.errors import ConfigError
from kvblend.host_memory import get_default_host_gib

Quality = Literal["fast", "balanced", "high"]
SelectorName = Literal["question", "cacheblend", "cacheblend-gradual", "heads", "none"]
PreambleName = Literal["passage", "bos"]
Gibibytes = Annotated[float, msgspec.Meta(ge=0, le=2**20)]
Ratio = Annotated[float, msgspec.Meta(ge=0, le=1)]

MAX_NAME_LENGTH = 1024
MAX_NAMES_PER_REQUEST = 256
# Any text without control characters and surrogates.
DocumentName = Annotated[
    str,
    msgspec.Meta(max_length=MAX_NAME_LENGTH, pattern=r"\A[^\x00-\x1f\x7f-\x9f\ud800-\udfff]+\Z"),
]
DocumentNames = Annotated[
    tuple[DocumentName, ...], msgspec.Meta(min_length=1, max_length=MAX_NAMES_PER_REQUEST)
]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The keys of `kv_connector_extra_config`. Capacities are per worker."""

    quality: Quality = "balanced"
    attention: str | None = None  # an adapter's name; None selects the fastest usable one
    learn: bool = True  # store recurring spans automatically
    share_learned: bool = False  # also write them to the shared tiers
    read_only: bool = False  # change no shared tier; vLLM's role `kv_consumer` implies it
    audit_share: Ratio = 0.005  # the fraction of blends that are compared with full prefill
    calibrate: bool = True  # on an unmeasured architecture, audits must confirm each preset first
    cost_model: bool = True  # prefill a request whose blend is predicted to be no faster
    device_gib: Gibibytes = 0
    host_gib: Gibibytes = msgspec.field(default_factory=get_default_host_gib)
    disk_path: str | None = None
    disk_gib: Gibibytes = 64  # of the whole directory, across all processes
    redis_url: str | None = None
    store_url: str | None = None
    store_token: str | None = None  # None reads KVBLEND_STORE_TOKEN
    s3_url: str | None = None
    codec: CodecName = "compact"  # of new chunks; those of a more precise codec also match
    ttl_seconds: Annotated[float, msgspec.Meta(gt=0, le=10**9)] | None = None

    @property
    def has_shared_tier(self) -> bool:
        """Whether chunks outlive the engine."""
        return bool(self.disk_path or self.redis_url or self.store_url or self.s3_url)

    @property
    def is_sharing_learned(self) -> bool:
        return self.share_learned and self.has_shared_tier and not self.read_only

    @property
    def can_learn(self) -> bool:
        """Whether learning is enabled, and a tier can keep its chunks."""
        return self.learn and bool(self.device_gib or self.host_gib or self.is_sharing_learned)


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The keys of a request's `kv_transfer_params.kvblend`."""

    enabled: bool = True
    quality: Quality | None = None  # None means `Settings.quality`
    recompute_ratio: Ratio | None = None
    selector: SelectorName = "question"
    preamble: PreambleName = "passage"  # which copy of a document is stored or looked up
    store: bool = False
    explain: bool = False  # add an `Explanation` to the response
    name: DocumentName | None = None  # of the document that `store` stores
    # Whether `store` adds excerpt chunks, by default to a long document, or `check` requires them.
    excerpts: bool | None = None
    check: DocumentNames | None = None  # report whether these names or unnamed ids are stored
    delete: DocumentNames | None = None  # delete the tenant's documents that have these names
    delete_scope: Literal["all_models", "model"] | None = None  # None means "all_models"
    list_prefix: DocumentName | None = None  # report the tenant's names that start with this
    list_after: DocumentName | None = None  # the last name of the previous page

    def __post_init__(self) -> None:
        if self.name is not None and not self.store:
            raise ValueError("`name` requires `store`")
        if self.excerpts is not None and not (self.store or self.check):
            raise ValueError("`excerpts` requires `store` or `check`")
        if self.delete_scope and not self.delete:
            raise ValueError("`delete_scope` requires `delete`")
        if self.list_after is not None and self.list_prefix is None:
            raise ValueError("`list_after` requires `list_prefix`")
        if self.store + bool(self.check) + bool(self.delete) + bool(self.list_prefix) > 1:
            raise ValueError("set only one of `store`, `check`, `delete` and `list_prefix`")

    @property
    def is_document_request(self) -> bool:
        """Whether the request manages documents, so that its completion is not used."""
        return bool(self.store or self.check or self.delete or self.list_prefix)

    @property
    def is_preset(self) -> bool:
        """Whether `quality` alone decides which tokens are recomputed."""
        return self.recompute_ratio is None and self.selector == "question"


def parse_config[Config: (Settings, Options)](config_type: type[Config], raw: object) -> Config:
    """Validate user input. Raises a `ConfigError` that names the invalid key."""
    try:
        return msgspec.convert(raw, config_type)
    except (msgspec.ValidationError, UnicodeError) as error:
        message = str(error)
    # The message quotes the input, which can have any length, and ends with the key.
    if len(message) > 300:
        message = f"{message[:150]}...{message[-150:]}"
    raise ConfigError(f"kvblend {config_type.__name__.lower()}: {message}")


def parse_options(raw_options: object, settings: Settings) -> Options:
    """Validate a request's options, and take the default `quality` from `settings`."""
    options = parse_config(Options, raw_options)
    return msgspec.structs.replace(options, quality=options.quality or settings.quality)
