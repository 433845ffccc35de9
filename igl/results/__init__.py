"""The results table: loading and merging it, answers, plots and the HTML report. Imports no torch."""

from igl.results.answers import required
from igl.results.collect import collect, load
from igl.results.comparison import compare
from igl.results.plots import plot_curves, plot_depth, plot_heatmap

__all__ = ["collect", "compare", "load", "plot_curves", "plot_depth", "plot_heatmap", "required"]
