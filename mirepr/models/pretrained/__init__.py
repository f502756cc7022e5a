"""Models that go by name and embed images, text or both, each with its own preprocessing."""
