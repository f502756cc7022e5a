"""`embed` and `probe`: from a model and data to features, and to their scores."""
