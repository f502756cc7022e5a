"""What made a set of embeddings, so that those of different models are never compared."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Maker:
    """The model behind some embeddings. Files hold it as JSON, under the name `made_by`.

    Attributes:
        space: A fingerprint of the weights and the preprocessing. Embeddings can be compared where it is equal.
        description: The model in words, for messages.
        source: The path or name that loads the model again, if there is one.
    """

    space: str
    description: str
    source: str | None = None

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: Any) -> Self:
        try:
            return cls(**json.loads(str(text)))
        except (ValueError, TypeError) as error:
            raise ValueError("its made_by entry is not one that mirepr wrote") from error


def check_same_maker(makers: dict[str, Maker | None]) -> None:
    """Refuse embeddings, each under its name, that come from different models. An unknown maker matches any."""
    known = {name: maker for name, maker in makers.items() if maker is not None}
    if len({maker.space for maker in known.values()}) > 1:
        found = " and ".join(f"{name} by {maker.description} ({maker.space})" for name, maker in known.items())
        raise ValueError(f"different models made these embeddings, so they cannot be compared: {found}")
