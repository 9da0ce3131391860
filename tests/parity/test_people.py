"""People's CRP against psifr, on the two experiments that come with it."""

from importlib import resources

import numpy as np
import pytest
from psifr import fr

from memojax import cmr


@pytest.mark.parametrize("name", ["Morton2013", "peers_notask"])
def test_the_crp_is_psifrs(name):
    table = fr.sample_data(name)
    expected = fr.lag_crp(fr.merge_free_recall(table)).groupby("lag")["prob"].mean()[cmr.LAGS]
    for given in (table, resources.files("psifr") / "data" / f"{name}.csv"):
        np.testing.assert_allclose(cmr.lag_crp(given), expected, rtol=1e-12)
    assert cmr.fit(cmr.lag_crp(table)).distance < 0.1
