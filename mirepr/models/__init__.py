"""Image encoders, and towers for paired features. This file imports nothing, since timm is slow to load."""
