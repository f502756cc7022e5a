"""Models of the sentence-transformers library, which also wraps any Hugging Face text encoder."""

from typing import Any

import torch
from torch import Tensor, nn

from mirepr.data import Split
from mirepr.models.pretrained.model import Branch, Role

_PROMPT_NAMES = {None: (), "query": ("query",), "document": ("document", "passage", "corpus")}


def sentence_branches(source: Any, max_tokens: int | None) -> dict[str, Branch]:
    """From a name, or from a SentenceTransformer, which is used as it is."""
    from sentence_transformers import SentenceTransformer

    model = source
    if isinstance(source, str):
        model = SentenceTransformer(source, device="cpu", model_kwargs={"dtype": torch.float32})
        if max_tokens is not None:
            model.max_seq_length = min(max_tokens, getattr(model[0].config, "max_position_embeddings", max_tokens))
    elif max_tokens is not None:
        raise ValueError("max_tokens goes with a model's name: on a SentenceTransformer, set max_seq_length")

    def prepare_texts(texts: list[str], role: Role = None) -> dict[str, Any]:
        names = [*_PROMPT_NAMES[role], model.default_prompt_name]
        prompt = next(filter(None, map(model.prompts.get, names)), None)
        task = {} if role is None else {"task": role}
        return {**model.preprocess(texts, prompt=prompt, **task), **task}

    def prepare_images(images: Split) -> dict[str, Any]:
        return dict(model.preprocess(list(images.pictures())))

    later_steps: list[Any] = [
        (type(step).__name__, getattr(step, "get_config_dict", dict)()) for step in list(model)[1:]
    ]
    module, settings = _Sentences(model), [later_steps, model.truncate_dim, model.max_seq_length]
    branches = {"text": Branch("text", module, prepare_texts, settings)}
    if model.supports("image"):
        branches["image"] = Branch("image", module, prepare_images, [*settings, "image"])
    return branches


class _Sentences(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.similarity = model, model.similarity_fn_name

    def forward(self, task: Role = None, **batch: Any) -> Tensor:
        output = self.model(batch, **({} if task is None else {"task": task}))
        return output["sentence_embedding"][:, : self.model.truncate_dim]
