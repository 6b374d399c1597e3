"""Engines with different codecs that share one store."""

from contextlib import ExitStack

import pytest
import torch

from kvblend.chunk import get_tenant_id
from kvblend.store.documents.client import build_name_page, build_statuses
from kvblend.store.documents.types import DocumentSelector
from kvblend_transformers import KVBlend
from tests.utils.models import ARCHITECTURES, load_smol_tokenizer, make_tiny_model, random_token_ids
from tests.utils.wait import wait_until

CODECS = ["lossless", "int8", "compact", "dense"]
NO_RECOMPUTE = {"selector": "none", "recompute_ratio": 0.0}


@pytest.fixture(scope="module")
def blends(tmp_path_factory):
    model, path = make_tiny_model(*ARCHITECTURES["llama"]), str(tmp_path_factory.mktemp("store"))
    with ExitStack() as stack:
        yield {
            codec: stack.enter_context(
                KVBlend(model, load_smol_tokenizer(), codec=codec, disk_path=path)
            )
            for codec in CODECS
        }


def prefill(blend, document):
    return blend.prefill([5, 6, 7, *document, 8, 9], **NO_RECOMPUTE)


def is_matched(blend, document):
    return prefill(blend, document).usage.matched_tokens > 0


def test_an_engine_is_served_its_own_codec_and_the_more_precise_ones(blends):
    documents = [random_token_ids(100, seed) for seed in range(len(CODECS))]
    for codec, document in reversed(list(zip(CODECS, documents, strict=True))):
        blends[codec].store(document)
    for index, codec in enumerate(CODECS):
        # The lossless document was stored last, so the catalog has then seen all.
        wait_until(lambda codec=codec: is_matched(blends[codec], documents[0]))
        matches = [is_matched(blends[codec], document) for document in documents]
        assert matches == [other <= index for other in range(len(CODECS))]
    first, second = (prefill(blends[codec], documents[0]).cache for codec in ("lossless", "dense"))
    assert torch.equal(first.layers[-1].values, second.layers[-1].values)


def test_a_name_is_one_document_across_the_codecs_that_an_engine_reads(blends):
    old_text, new_text = random_token_ids(100, 10), random_token_ids(100, 11)
    blend, tenant = blends["compact"], get_tenant_id(None)
    documents, models = blend._registry.documents, blend._registry.list_model_ids("passage")

    def get_document_id():
        (status,) = build_statuses(documents.lookup(models, tenant, ["manual"]).wait(), 1)
        return status.document

    old_id = blends["lossless"].store(old_text, name="manual")
    assert get_document_id() == old_id
    assert build_name_page(documents.list_names(models, tenant).wait(), "man", None) == ["manual"]
    blend.store(old_text, name="manual")
    assert is_matched(blends["lossless"], old_text)  # the same text replaces nothing

    new_id = blend.store(new_text, name="manual")
    assert get_document_id() == new_id
    wait_until(lambda: not is_matched(blend, old_text))
    blends["lossless"].store(new_text, name="manual")
    assert documents.delete(tenant, ["manual"], models).wait().get_results() == {"disk": 2}
    wait_until(lambda: not is_matched(blend, new_text))


@pytest.mark.parametrize("is_pinned", [True, False])
@pytest.mark.parametrize("codecs", [("lossless", "compact"), ("compact", "lossless")])
def test_a_replacement_in_another_codec_keeps_the_pin(blends, codecs, is_pinned):
    name = f"{codecs} {is_pinned}"
    old_blend, new_blend = (blends[codec] for codec in codecs)
    (tier,), selector = new_blend._registry._catalog.tiers, DocumentSelector(name=name)
    old_blend.store(random_token_ids(100, 20), name=name)
    tier.documents.pin([selector], is_pinned)
    new_id = new_blend.store(random_token_ids(100, 21), name=name)
    entries = tier.documents.select(selector)
    assert [(entry.document, entry.pinned) for entry in entries] == [(new_id, is_pinned)]
    pinned_ids = [entry.document for entry in tier.lookup(tier.list_keys()) if entry.pinned]
    assert pinned_ids == [new_id] * is_pinned
    tier.documents.delete([selector])
