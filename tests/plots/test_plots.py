import equinox as eqx
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import sokolstat as ss
from tests.simulate import regular

pytestmark = pytest.mark.xdist_group("ou.fit")
NAMES = ["a", r"$\notmath$", "_c"]


@pytest.fixture
def net():
    yield ss.ou.fit(regular(0, 3, 300, 0.5)[1], 0.5, names=NAMES)
    pyplot.close("all")


def drawn(*args, **options):
    figure = ss.plot(*args, **options)
    figure.canvas.draw()
    return figure


def test_the_network_has_an_arrow_for_each_edge(net):
    [axes] = drawn(net).axes
    assert len(axes.patches) == len(net.edges()) > 0
    assert [text.get_text() for text in axes.texts] == NAMES


def test_the_heat_map_has_targets_in_rows(net):
    axes = drawn(net, "drift").axes[0]
    assert np.array_equal(np.sign(axes.images[0].get_array()), np.sign(net.drift))
    assert axes.get_ylabel() == "target"


def test_the_path_shows_df_and_risk(net):
    _, df, risk = drawn(net.path).axes
    assert_allclose(df.lines[0].get_ydata()[::-1], net.path.df)
    assert_allclose(risk.lines[0].get_ydata()[::-1], net.path.risk)


def test_the_path_of_a_small_network_names_its_edges(net):
    axes = drawn(net.path).axes[0]
    texts = axes.get_legend().texts
    assert len(texts) >= len(net.edges())
    for text, line in zip(texts, axes.lines, strict=False):
        source, target = map(NAMES.index, text.get_text().split(" → "))
        ratio = net.path.scale[source] / net.path.scale[target]
        assert_allclose(line.get_ydata()[::-1], net.path.drifts[:, target, source] * ratio)


def test_a_risk_path_names_its_least_point():
    path = ss.risk.soft_threshold([9.0, -0.5, 0.2, 0.1], 1.0)
    [axes] = drawn(path).axes
    pyplot.close("all")
    assert axes.get_legend().texts[-1].get_text() == "least risk"
    assert_allclose(axes.lines[-1].get_xdata(), path.level)


def test_a_forecast_has_a_panel_for_each_variable(net):
    forecast = net.forecast([0.0, 1, 2])
    for j, axes in enumerate(drawn(forecast).axes):
        assert axes.get_title() == NAMES[j]
        assert_allclose(axes.lines[0].get_ydata(), forecast.mean[:, j])


def test_the_axis_of_a_held_variable_does_not_magnify_rounding(net):
    forecast = net.model.do({"a": 8.0}).forecast(net.last, [0.0, 1, 2])
    blurred = eqx.tree_at(lambda f: f.mean, forecast, forecast.mean.at[1, 0].add(1e-13))
    assert_allclose(drawn(blurred).axes[0].get_ylim(), [7.6, 8.4])


def test_drawing_leaves_the_settings_alone(net):
    before = dict(pyplot.rcParams)
    assert not drawn(net).axes[0].spines["top"].get_visible()
    assert dict(pyplot.rcParams) == before


def test_it_draws_on_a_given_figure(net):
    figure = Figure()
    assert ss.plot(net, figure=figure) is figure and not pyplot.get_fignums()


def test_what_cannot_be_drawn_is_refused(net):
    with pytest.raises(ValueError, match="'drift'"):
        ss.plot(net, "pie")
    with pytest.raises(ValueError, match="no picture"):
        ss.plot(net.drift)
