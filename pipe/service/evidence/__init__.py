"""Facts that explain a slow inference, read by the pump so that an inference pays nothing for them.

The kernel keeps running totals. The pump reads them a few times a second, and shares each increase
among the inferences that ran meanwhile. So these facts are exact in sum for a thread that does
little else, and estimates for a single inference. Only garbage collections are timed one by one.
"""

from .sources import Evidence, Source

__all__ = ["Evidence", "Source"]
