"""Pictures of a fit. They need the extra `plot`. Each takes axes to draw on, or makes them, and returns them."""

from jhmm.plot.covariates import effects
from jhmm.plot.curves import selection_scores, training_curve
from jhmm.plot.diagnostics import residuals
from jhmm.plot.fans import forecast
from jhmm.plot.histograms import densities
from jhmm.plot.matrices import transition_matrix
from jhmm.plot.timeline import series

__all__ = [
    "densities",
    "effects",
    "forecast",
    "residuals",
    "selection_scores",
    "series",
    "training_curve",
    "transition_matrix",
]
