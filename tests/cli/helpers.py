"""Running `kvblend` commands in the test's process."""

from typer.testing import CliRunner

from kvblend.cli import app


def run_kvblend(*arguments):
    unset_variables = dict.fromkeys(["KVBLEND_REDIS_URL", "KVBLEND_S3_URL", "KVBLEND_STORE_TOKEN"])
    command = list(map(str, arguments))
    return CliRunner().invoke(app, command, env=unset_variables, catch_exceptions=False)


def run_doctor(*arguments):
    """The exit code, and the text of each output row by its name."""
    result = run_kvblend("doctor", *arguments)
    rows = [line for line in result.stdout.splitlines() if line.startswith("  ")]
    return result.exit_code, {row[:15].strip(): row[16:] for row in rows}
