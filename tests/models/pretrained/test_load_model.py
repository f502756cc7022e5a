import json
import shutil
import sqlite3

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer
from tiny_models import tiny_clip, tiny_open_clip, tiny_siglip, tiny_text_model, tiny_vit
from torch import nn
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification, AutoTokenizer

import mirepr
from mirepr.data import load_images
from mirepr.models.pretrained.loading import is_pretrained_name, load_model

TEXTS = ["a cat", "Two dogs run on a very long beach, far from the town where they live", "", "a cat"]


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MIREPR_DATA", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return tiny_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture
def photos(photo_folder):
    return sorted(photo_folder.rglob("*.jpg"))[:5]


def close(found, expected):
    np.testing.assert_allclose(found, np.asarray(expected), atol=2e-5)


@pytest.mark.parametrize(("make", "padding"), [(tiny_clip, False), (tiny_siglip, "max_length")])
@torch.no_grad()
def test_hugging_face_models_equal_transformers_one_item_at_a_time(make, padding, tmp_path, photos):
    folder = make(tmp_path / "model")
    ours, theirs, tokenizer = (
        load_model(folder),
        AutoModel.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    pixels = AutoImageProcessor.from_pretrained(folder)([Image.open(path) for path in photos], return_tensors="pt")
    close(ours.embed_images(photos), theirs.get_image_features(**pixels).pooler_output)
    tokens = [tokenizer(text, padding=padding, truncation=True, return_tensors="pt") for text in TEXTS]
    close(ours.embed_texts(TEXTS), torch.cat([theirs.get_text_features(**each).pooler_output for each in tokens]))


@torch.no_grad()
def test_open_clip_equals_its_own_library(tmp_path, photos):
    name = f"local-dir:{tiny_open_clip(tmp_path / 'model')}"
    ours, (theirs, transform) = load_model(tmp_path / "model"), open_clip.create_model_from_pretrained(name)
    close(ours.embed_images(photos), theirs.encode_image(torch.stack([transform(Image.open(x)) for x in photos])))
    close(ours.embed_texts(TEXTS), theirs.encode_text(open_clip.get_tokenizer(name)(TEXTS)))
    assert load_model(ours.maker.source).maker.space == ours.maker.space

    (tmp_path / "model" / "open_clip_model.safetensors").unlink()
    with pytest.raises(ValueError, match="cannot load"):
        load_model(name)


def test_a_text_model_uses_its_prompts(tmp_path):
    folder = tiny_text_model(tmp_path / "model", prompts={"query": "find ", "passage": "about "})
    ours, theirs = load_model(folder), SentenceTransformer(str(folder))
    close(ours.embed_texts(TEXTS), theirs.encode(TEXTS))
    close(ours.embed_texts(TEXTS, "query"), theirs.encode(TEXTS, prompt_name="query"))
    close(ours.embed_texts(TEXTS, "document"), theirs.encode(TEXTS, prompt_name="passage"))
    assert load_model(theirs).maker.space == ours.maker.space

    theirs.max_seq_length = 8
    close(load_model(folder, max_tokens=8).embed_texts(TEXTS), theirs.encode(TEXTS))
    with pytest.raises(ValueError, match="embeds text and not images"):
        ours.embed_images([])


@torch.no_grad()
def test_a_classifier_gives_the_features_that_its_head_reads(tmp_path, photos):
    folder = tiny_vit(tmp_path / "model")
    classifier = AutoModelForImageClassification.from_pretrained(folder)
    pixels = AutoImageProcessor.from_pretrained(folder)([Image.open(path) for path in photos], return_tensors="pt")
    features = torch.from_numpy(load_model(folder).embed_images(photos))
    close(classifier.classifier(features), classifier(**pixels).logits)


def test_our_own_encoder_is_the_same_model_as_in_embed(tmp_path, photos):
    encoder = mirepr.create_encoder("convnet", image_size=16, normalize=True)
    encoder.save(tmp_path / "encoder.safetensors")
    model = load_model(tmp_path)
    close(model.embed_images(photos), mirepr.embed(encoder, photos))
    assert model.maker.space == encoder.maker().space
    assert not any(map(is_pretrained_name, (tmp_path, encoder, "resnet18", "timm/resnet18.a1_in1k", "./absent")))


@pytest.mark.parametrize("make", [tiny_clip, tiny_siglip, tiny_open_clip])
def test_every_weight_of_a_branch_is_trained_by_its_features(make, tmp_path, photos):
    model = load_model(make(tmp_path / "model"))
    for branch, items in ((model.image, load_images(photos).train), (model.text, TEXTS)):
        branch.module(**branch.prepare(items)).square().sum().backward()
        assert all(weight.grad is not None for weight in branch.module.parameters())


def counted(branch):
    rows = []
    branch.module.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    return rows


def test_each_item_is_embedded_once_whatever_its_name(clip, photos, tmp_path):
    first = load_model(clip).embed_images(photos[:3]), load_model(clip).embed_texts(TEXTS[:1])
    model = load_model(shutil.copytree(clip, tmp_path / "moved"))
    images, texts = counted(model.image), counted(model.text)
    renamed = shutil.copy(photos[0], tmp_path / "renamed.jpg")
    assert np.array_equal(model.embed_images([renamed, *photos[1:]])[:3], first[0])
    assert np.array_equal(model.embed_texts(TEXTS)[[0, 3]], first[1][[0, 0]])
    assert (images, texts) == ([2], [2])

    shutil.copy(photos[4], renamed)
    assert np.array_equal(model.embed_images([renamed]), model.embed_images(photos[4:]))
    model.embed_texts(TEXTS, cache=False)
    assert texts == [2, 3]


def test_other_weights_or_preprocessing_are_another_model(clip, photos, tmp_path):
    model = load_model(clip)
    before, space = model.embed_images(photos), model.maker.space
    next(model.image.module.parameters()).data.add_(torch.linspace(0, 1, 16))
    assert model.maker.space != space
    assert not np.allclose(model.embed_images(photos), before, atol=1e-3)

    file = shutil.copytree(clip, tmp_path / "other") / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [0, 0, 0]}))
    assert not np.allclose(load_model(file.parent).embed_images(photos), before, atol=1e-3)


def test_stopped_work_is_kept(clip):
    model, texts = load_model(clip), [f"text {number}" for number in range(70)]
    rows = counted(model.text)

    def interrupt(*_):
        if len(rows) == 2:
            raise KeyboardInterrupt

    hook = model.text.module.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.embed_texts(texts)
    hook.remove()
    model.embed_texts(texts)
    assert rows == [32, 32, 6]


def test_a_damaged_cache_costs_only_time(clip, tmp_path):
    expected = load_model(clip).embed_texts(TEXTS)
    (file,) = (tmp_path / "cache").rglob("*.sqlite")
    assert sqlite3.connect(file).execute("SELECT count(*) FROM embeddings").fetchone() == (3,)
    file.write_bytes(b"not a database" * 100)
    with pytest.warns(UserWarning, match="cannot keep embeddings"):
        assert np.array_equal(load_model(clip).embed_texts(TEXTS), expected)


def test_a_head_reuses_the_features_before_it(clip):
    branch, head = load_model(clip).text, nn.Linear(8, 3)
    features, rows = branch.embed(TEXTS), counted(branch)
    followed = branch.followed_by(head)
    close(followed.embed(TEXTS), head(torch.from_numpy(features)).detach())
    assert rows == []
    assert followed.fingerprint != branch.fingerprint
    close(followed.module(**followed.prepare(TEXTS)).detach(), followed.embed(TEXTS))


def test_wrong_names_are_explained(clip, tmp_path):
    with pytest.raises(ValueError, match="ViT-B-32/WEIGHTS.*openai"):
        load_model("ViT-B-32")
    with pytest.raises(FileNotFoundError, match="absent"):
        load_model(tmp_path / "absent")
    damaged = shutil.copytree(clip, tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"x")
    with pytest.raises(ValueError, match="cannot load .*damaged"):
        load_model(damaged)
