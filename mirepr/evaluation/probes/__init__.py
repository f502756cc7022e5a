"""Scoring features by how well they predict labels."""
