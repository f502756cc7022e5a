"""Learning from pairs: `align` and `audit`."""
