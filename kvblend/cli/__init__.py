"""The `kvblend` command. Slow modules are imported inside functions, so that --help is quick."""

import typer

from kvblend.cli import bench, doctor, explain, serve, store, warm
from kvblend.cli.command import StrictCommand

app = typer.Typer(
    help="Reuse each document's KV cache anywhere in a prompt.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("warm", cls=StrictCommand)(warm.warm_corpus)
app.command("explain", cls=StrictCommand)(explain.explain_prompt)
app.command("doctor", cls=StrictCommand)(doctor.check_installation)
app.command("bench", cls=StrictCommand)(bench.benchmark_methods)
app.command("serve", cls=StrictCommand)(serve.run_service)
app.add_typer(store.app, name="store")
