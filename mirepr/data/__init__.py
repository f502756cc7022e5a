"""Readers for images and for tables of features, the built-in data, and augmentation."""

from mirepr.data.augment import BatchAugment
from mirepr.data.factored import FactoredImages, load_factored
from mirepr.data.images import UNLABELLED, ImageData, Split
from mirepr.data.sources import Source, load_images
from mirepr.data.tables import Table, read_table

__all__ = [
    "UNLABELLED",
    "BatchAugment",
    "FactoredImages",
    "ImageData",
    "Source",
    "Split",
    "Table",
    "load_factored",
    "load_images",
    "read_table",
]
