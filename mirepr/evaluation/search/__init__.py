"""Searching a gallery, and scoring what a search finds."""
