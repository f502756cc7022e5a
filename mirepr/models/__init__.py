"""Encoders."""

from mirepr.models.encoder import Encoder, create_encoder, load_encoder

__all__ = ["Encoder", "create_encoder", "load_encoder"]
