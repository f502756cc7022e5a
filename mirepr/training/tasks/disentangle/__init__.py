"""Learning a few independent latents: `disentangle`."""
