"""Training an image encoder: `train` and `compare`."""
