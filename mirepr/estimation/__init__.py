"""Estimating mutual information from samples."""
