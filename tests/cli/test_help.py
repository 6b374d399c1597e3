"""`kvblend --help`."""

import subprocess
import sys

SCRIPT = """
import sys
from kvblend.cli import app
app(["--help"], standalone_mode=False)
assert not (imported := {"torch", "numpy", "httpx2"} & sys.modules.keys()), imported
"""


def test_help_imports_no_slow_module():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert "Reuse each document's KV cache" in output
