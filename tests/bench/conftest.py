import pytest
from typer.testing import CliRunner

from kvblend.cli import app


@pytest.fixture
def run_bench(tmp_path, monkeypatch):
    """Runs `kvblend bench` in `tmp_path`, which has `cases.jsonl`. No engine may start."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "kvblend.clients.offline.start_vllm", lambda *_, **__: pytest.fail("the engine was started")
    )
    (tmp_path / "cases.jsonl").write_text('{"passages": ["a"], "question": "q"}')
    return lambda *arguments: CliRunner().invoke(app, ["bench", *map(str, arguments)])
