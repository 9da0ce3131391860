"""CMR, the contextual maintenance and retrieval model of human recall, as Ji-An, Zhou, Benna and Mattar use it."""

from memojax.cmr.fitting import Fit, fit
from memojax.cmr.gaussian import gaussian_distance
from memojax.cmr.recall import LAGS, crp, simulate
from memojax.cmr.table import Table, compute_table, shipped_table

__all__ = ["LAGS", "Fit", "Table", "compute_table", "crp", "fit", "gaussian_distance", "shipped_table", "simulate"]
