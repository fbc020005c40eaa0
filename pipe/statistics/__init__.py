"""What inferences add up to: the one definition of a layer's time, and totals and quantiles."""

from .attribution import Attribution, Totals
from .row_costs import RowCosts
from .sink import Statistics
from .summary import FactStatistics, LayerStatistics, NetworkStatistics

__all__ = [
    "Attribution",
    "FactStatistics",
    "LayerStatistics",
    "NetworkStatistics",
    "RowCosts",
    "Statistics",
    "Totals",
]
