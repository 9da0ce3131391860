"""CMR, the contextual maintenance and retrieval model of human recall, as Ji-An, Zhou, Benna and Mattar use it."""

from memojax.heads.cmr.fitting import Fit, fit
from memojax.heads.cmr.gaussian import gaussian_distance
from memojax.heads.cmr.people import lag_crp
from memojax.heads.cmr.recall import LAGS, crp, simulate
from memojax.heads.cmr.table import Table, compute_table, shipped_table

__all__ = [
    "LAGS",
    "Fit",
    "Table",
    "compute_table",
    "crp",
    "fit",
    "gaussian_distance",
    "lag_crp",
    "shipped_table",
    "simulate",
]
