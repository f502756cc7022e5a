"""Scoring latents against known factors."""
