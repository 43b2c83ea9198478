"""Independent components and linear causal orders, with a verdict on what the data determine."""

from sokolstat.ica.causal_order import CausalOrder, lingam
from sokolstat.ica.components import Components, fit
from sokolstat.ica.experiment import Contamination, contamination

__all__ = ["CausalOrder", "Components", "Contamination", "contamination", "fit", "lingam"]
