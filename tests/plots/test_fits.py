import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import sokolstat as ss
from tests.estimation.cases import START, X, Y, decay

pytestmark = pytest.mark.xdist_group("nls")


@pytest.fixture(autouse=True)
def _close():
    yield
    pyplot.close("all")


def test_the_curve_is_drawn_on_a_fine_grid_with_both_bands():
    fit = ss.nls(decay, X, Y, START)
    [axes] = ss.plot(fit).axes
    grid, mean = axes.lines[0].get_data()
    assert len(grid) > len(X) and len(axes.get_legend_handles_labels()[1]) == 2
    assert_allclose(mean, decay(fit.params, grid))


def test_a_model_that_needs_its_own_rows_is_drawn_on_them():
    fit = ss.nls(lambda b, x: decay(b, x - x.mean()), X, Y, START)
    assert_allclose(ss.plot(fit).axes[0].lines[0].get_ydata(), fit.fitted)


def test_residuals_and_the_normal_plot_show_every_row():
    fit = ss.nls(decay, X, Y, START)
    panels = ss.plot(fit, "residuals").axes
    assert [axes.get_xlabel() for axes in panels] == ["row", "fitted", "x"]
    assert_allclose(panels[2].collections[0].get_offsets(), np.c_[X, fit.residuals])
    assert_allclose(panels[0].lines[-1].get_ydata(), fit.residuals)
    assert {axes.get_subplotspec().rowspan.start for axes in panels} == {0}
    points = ss.plot(fit, "normal").axes[0].collections[0].get_offsets()
    assert_allclose(points[:, 1], np.sort(fit.residuals) / fit.sigma)


def test_profiles_pass_through_the_intervals():
    fit = ss.nls(decay, X, Y, START)
    values = ss.plot(fit, "profile").axes[1].lines[0].get_xdata()
    assert_allclose(values[[1, -2]], np.array(fit.confint(method="profile"))[:, 1])
