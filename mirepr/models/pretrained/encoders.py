"""An image encoder of timm's or of our own, as a model."""

from dataclasses import dataclass

from torch import Tensor

from mirepr.data import Split
from mirepr.models.encoder import Encoder, FromPixels
from mirepr.models.pretrained.model import Branch, Model
from mirepr.provenance import Maker

_PIXELS_PER_BATCH = 2**19


def encoder_model(encoder: Encoder, source: str | None) -> Model:
    size = encoder.image_size

    def prepare(images: Split) -> dict[str, Tensor]:
        batches = images.batches(size, len(images), channels=encoder.in_channels, preprocessing=encoder.preprocessing)
        return {"pixels": next(batches)}

    settings = [encoder.plain_maker().space]
    batch_size, scale = max(16, _PIXELS_PER_BATCH // size**2), encoder.pixel_scale or (0, 255)
    branch = Branch("image", FromPixels(encoder), prepare, settings, batch_size, scale)
    return _EncoderModel(image=branch, description=source or encoder.name, source=source)


@dataclass(frozen=True, eq=False)
class _EncoderModel(Model):
    @property
    def maker(self) -> Maker:
        """The encoder's own, so that what `embed` wrote can be searched."""
        module = self.branch("image").module
        return module.encoder.maker(self.source) if isinstance(module, FromPixels) else super().maker
