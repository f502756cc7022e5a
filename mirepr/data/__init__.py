"""Image data: readers, the built-in set, and augmentation."""

from mirepr.data.augment import BatchAugment
from mirepr.data.images import UNLABELLED, ImageData, Split
from mirepr.data.sources import Source, load_images

__all__ = ["UNLABELLED", "BatchAugment", "ImageData", "Source", "Split", "load_images"]
