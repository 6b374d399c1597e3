"""A plot of quality against speed."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from kvblend.bench.results import Results
from kvblend.bench.summary import MethodSummary
from kvblend.bench.table import METRIC_NAMES
from kvblend.errors import ConfigError

_MARKERS = "osD^vPX*"


def check_plot_format(path: Path) -> None:
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower().removeprefix(".") not in formats:
        raise ConfigError(f"--plot must end in one of {', '.join(formats)}, got {path}")


def save_plot(results: Results, summaries: list[MethodSummary], path: Path) -> None:
    points = [
        (summary.method, summary.speed, summary.quality)
        for summary in summaries
        if summary.speed and summary.quality
    ]
    if not points:
        raise ConfigError("--plot needs quality, which the run did not measure")
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    kl_axes, score_axes = figure.subplots(1, 2)
    for index, (method, speed, quality) in enumerate(points):
        for axes, mean, interval in (
            (kl_axes, quality.kl, quality.kl_interval),
            (score_axes, quality.change, quality.change_interval),
        ):
            axes.plot([speed.speedup] * 2, interval or [mean] * 2, color=f"C{index}", alpha=0.5)
            marker = _MARKERS[index % len(_MARKERS)]
            axes.plot(speed.speedup, mean, marker, color=f"C{index}", markersize=8, label=method)
    kl_axes.set_ylabel("KL from stock, nats (lower is better)")
    score_axes.set_ylabel(f"change in {METRIC_NAMES[results.setup.metric]} (higher is better)")
    for axes in (kl_axes, score_axes):
        axes.set_xlabel("time to first token, times faster than stock")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    figure.legend(*kl_axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    title = f"{results.model}, {len(results.cases)} cases ({results.engine}); bars are 95% CIs"
    figure.suptitle(title, fontsize=10, parse_math=False)
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error}") from None
