"""Engines that share a corpus through a real S3 server."""

import json
from urllib.parse import quote

import pytest

from tests.cli.helpers import run_kvblend
from tests.utils.engines import assert_same_output, start_offline_engine, start_server
from tests.utils.models import load_smol_tokenizer, random_token_ids, save_tiny_model
from tests.utils.servers import S3, S3_SECRET_KEY
from tests.utils.texts import PASSAGES
from tests.utils.wait import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.s3]


def test_a_corpus_that_one_engine_stored_serves_another_through_an_outage_and_a_deletion(tmp_path):
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text("".join(f"{json.dumps(passage)}\n" for passage in PASSAGES[:2]))
    first, second = (load_smol_tokenizer().encode(passage) for passage in PASSAGES[:2])
    prompt = random_token_ids(8, 0) + second + first + random_token_ids(12, 1)
    with S3(tmp_path) as s3:
        model = save_tiny_model(tmp_path / "model")
        with start_server(model, tmp_path, "--enforce-eager", s3_url=s3.url) as server:
            for num_unchanged in (0, 2):
                result = run_kvblend("warm", corpus, "--url", server.url, "--json")
                assert result.exit_code == 0, result.output
                assert json.loads(result.stdout)["unchanged"] == num_unchanged
        log = server.log_path.read_text()
        assert "s3://***@bucket" in log
        assert S3_SECRET_KEY not in log
        assert quote(S3_SECRET_KEY, safe="") not in log

        settings = {"s3_url": s3.url, "host_gib": 0, "read_only": True}
        with start_offline_engine(model, settings) as engine:

            def generate_blend():
                assert engine.llm.reset_prefix_cache()
                return engine.generate(prompt, recompute_ratio=0.2, explain=True)

            def list_hit_tiers():
                spans = generate_blend().usage.get("explanation", {}).get("spans", ())
                return [span["tier"] for span in spans]

            wait_until(lambda: list_hit_tiers() == ["s3"] * 2)
            exact = engine.generate(prompt, enabled=False, salt="exact")
            with s3.suspend():
                assert_same_output(generate_blend(), exact)
            wait_until(lambda: list_hit_tiers() == ["s3"] * 2)
            result = run_kvblend("store", "delete", "--file", corpus, "--s3-url", s3.url)
            assert result.stdout == "s3: deleted 2 documents, 2 chunks\n"
            wait_until(lambda: generate_blend().usage.get("reason") == "no_match")
