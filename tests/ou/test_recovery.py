"""Simulations with known networks."""

import pytest

from benchmarks.accuracy import networks as recovery
from tests.data import needs_folder

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("recovery")]


@pytest.mark.parametrize("setting", recovery.SETTINGS, ids=str)
class TestEachSetting:
    @pytest.mark.parametrize("design", ["random", "unequal", "chain", "hub", "sink"])
    @pytest.mark.heavy
    def test_edge_f1(self, design, setting):
        assert recovery.mean_f1(design, *setting) >= 0.9

    @pytest.mark.heavy
    def test_independent_series_give_no_network(self, setting):
        assert recovery.false_edges(*setting) <= 1

    @pytest.mark.heavy
    def test_sure_nearly_finds_the_best_predictor(self, setting):
        assert recovery.sure_excess(*setting) <= 1.1


@needs_folder
@pytest.mark.heavy
def test_shuffled_t_cells_give_no_network():
    assert recovery.tcell_edges(shuffle=0) <= min(10, recovery.tcell_edges() - 1)


@needs_folder
@pytest.mark.parametrize("size, shared_course", [(10, False), (100, True)])
@pytest.mark.heavy
def test_dream4_is_ranked_as_well_as_by_a_lasso_var(size, shared_course):
    # At size 10, five series cannot spare a shared course; docs/benchmarks.md has that loss.
    ours = recovery.dream4(size, recovery.our_scores, shared_course)
    assert (ours >= recovery.dream4(size, recovery.lasso_var_scores, False)).all()
