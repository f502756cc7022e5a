"""Random models of a few thousand weights, saved as each library saves real ones."""

import json
import string
from pathlib import Path

import torch

_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_LETTERS = string.ascii_lowercase + string.digits
_VOCABULARY = [*_SPECIAL, *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
_TEXT = {**_SIZES, "vocab_size": len(_VOCABULARY), "max_position_embeddings": 48}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
_VISION = {**_SIZES, "image_size": 16, "patch_size": 8}


def _saved(folder, seed, build, *processors):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = build()
    for part in (model, *processors):
        part.save_pretrained(folder)
    return Path(folder)


def _tokenizer(*input_names):
    from transformers import BertTokenizer

    vocabulary = {token: index for index, token in enumerate(_VOCABULARY)}
    return BertTokenizer(vocab=vocabulary, model_max_length=48, model_input_names=list(input_names))


def tiny_clip(folder, seed=0):
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel

    config = CLIPConfig(text_config=_TEXT | _TOKENS, vision_config=_VISION, projection_dim=8)
    processor = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    return _saved(folder, seed, lambda: CLIPModel(config), processor, _tokenizer("input_ids", "attention_mask"))


def tiny_siglip(folder, seed=0):
    from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel

    config = SiglipConfig(text_config=_TEXT | _TOKENS, vision_config=_VISION)
    processor = SiglipImageProcessor(size={"height": 16, "width": 16})
    return _saved(folder, seed, lambda: SiglipModel(config), processor, _tokenizer("input_ids"))


def tiny_vit(folder, seed=0):
    """A classifier, whose files have no pooler."""
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    processor = ViTImageProcessor(size={"height": 16, "width": 16})
    return _saved(folder, seed, lambda: ViTForImageClassification(ViTConfig(**_VISION)), processor)


def tiny_text_model(folder, seed=0, prompts=None):
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel

    config = BertConfig(**_TEXT, initializer_range=0.5)
    _saved(folder, seed, lambda: BertModel(config), _tokenizer("input_ids", "attention_mask"))
    SentenceTransformer(str(folder), device="cpu", prompts=prompts).save(str(folder), create_model_card=False)
    return Path(folder)


def tiny_open_clip(folder, seed=0):
    import open_clip
    from safetensors.torch import save_file

    config = {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 16, "layers": 1, "width": 16, "head_width": 8, "patch_size": 8},
        "text_cfg": {"context_length": 16, "width": 8, "heads": 2, "layers": 1},
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        weights = open_clip.CLIP(**config).state_dict()
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "open_clip_model.safetensors")
    preprocessing = {"mean": [0.3, 0.4, 0.5], "std": [0.2, 0.2, 0.3], "resize_mode": "squash"}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing}))
    return folder
