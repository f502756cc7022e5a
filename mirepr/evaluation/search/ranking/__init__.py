"""Where each relevant item stands in its query's ranking, and the metrics that follow from that."""
