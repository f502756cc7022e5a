"""The workflows that start from a model's name and raw files."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytrec_eval
import torch
import torch.nn.functional as F
from PIL import Image
from search_data import assert_each_query_agrees, trec_scores
from sentence_transformers import SentenceTransformer
from shell import mirepr, results
from tiny_models import tiny_clip, tiny_text_model
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

from mirepr import embed, load_model, search
from mirepr.data import load_images
from mirepr.evaluation import score_benchmark, score_captions, zero_shot

NAMES = [f"{kind}/{number}.png" for kind in ("sea_lion", "cat", "dog") for number in range(6)]
WORDS = ["".join(np.random.default_rng(seed).choice(list("abcdefgh "), 12)).strip() for seed in range(36)]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return tiny_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(autouse=True)
def _photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(NAMES):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(256, size=(2, 2, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((20 + seed, 20)).save(Path("photos", name))


@torch.no_grad()
def by_transformers(clip, texts, names=NAMES):
    pixels = AutoImageProcessor.from_pretrained(clip)([Image.open(f"photos/{x}") for x in names], return_tensors="pt")
    tokens = AutoTokenizer.from_pretrained(clip)(texts, padding=True, return_tensors="pt")
    output = AutoModel.from_pretrained(clip)(**pixels, **tokens)
    return output.image_embeds, output.text_embeds


def write_karpathy(split_of):
    images = [
        {"filename": name, "split": split_of(row), "sentences": [{"raw": WORDS[row]}, {"raw": WORDS[row + 18]}]}
        for row, name in enumerate(NAMES)
    ]
    Path("photos/dataset_coco.json").write_text(json.dumps({"images": images}))


def test_recall_both_ways_equals_transformers_alone(clip):
    write_karpathy(lambda row: "test" if row < 14 else "val")
    images, texts = by_transformers(clip, WORDS[:14] + WORDS[18:32], NAMES[:14])
    scores, owners = images @ texts.T, torch.arange(14).repeat(2)
    found = results("score", clip, "photos", "--save", "scores.json")
    for k in (1, 5, 10):
        forward = (owners[scores.topk(k).indices] == torch.arange(14)[:, None]).any(1)
        backward = (scores.T.topk(k).indices == owners[:, None]).any(1)
        expected = pytest.approx([forward.numpy().mean(), backward.numpy().mean()])
        assert [found[f"hit_rate@{k}"], found["reverse"][f"hit_rate@{k}"]] == expected
    assert "R@10" in mirepr("score", clip, "photos").stdout
    assert results("compare-retrieval", "scores.json", "scores.json", "--reverse")["mrr"]["first"] == pytest.approx(
        found["reverse"]["mrr"]
    )

    assert score_captions(clip, "photos", hubness="val").map != found["map"]
    with pytest.raises(ValueError, match="being scored"):
        score_captions(clip, "photos", split="all", hubness="val")


def test_images_that_the_model_trained_on_do_not_score_it(clip):
    write_karpathy(lambda row: "train" if row < 8 else "test")
    model = replace(load_model(clip), trained_on=load_images([f"photos/{x}" for x in NAMES[:8]]).train.digests)
    assert score_captions(model, "photos", split="all") == score_captions(clip, "photos")
    with pytest.raises(ValueError, match="trained on these images"):
        score_captions(model, "photos", split="train")


def test_zero_shot_takes_the_mean_of_each_class_s_prompts(clip):
    templates, words = ["a {}", "the {} again"], ["sea lion", "kitten", "dog"]
    images, texts = by_transformers(clip, [each.format(word) for word in words for each in templates])
    nearest = (images @ F.normalize(texts.view(3, 2, -1).mean(1)).T).argmax(1)
    is_right = (nearest == torch.arange(3).repeat_interleave(6)).numpy()
    result = zero_shot(clip, "photos", templates, names={"cat": "kitten"})
    assert result.predictions == {
        name: NAMES[6 * best].partition("/")[0] for name, best in zip(NAMES, nearest, strict=True)
    }
    assert (result.top1, result.per_class["cat"]) == pytest.approx((is_right.mean(), is_right[6:12].mean()))

    Path("templates.txt").write_text("\n".join(templates))
    Path("names.csv").write_text("class,words\ncat,kitten\n")
    arguments = ["zero-shot", clip, "photos", "--template", "templates.txt", "--names", "names.csv"]
    assert results(*arguments)["per_class"] == result.per_class
    assert f"{result.top1:.1%}" in mirepr(*arguments).stdout
    assert "needs {}" in mirepr("zero-shot", clip, "photos", "--template", "a photo").stderr


def test_a_benchmark_equals_sentence_transformers_and_trec_eval(tmp_path):
    model = tiny_text_model(tmp_path / "model", prompts={"query": "q ", "document": "d "})
    Path("beir/qrels").mkdir(parents=True)
    corpus = pd.DataFrame({"_id": list(map(str, range(30))), "title": ["", "a title"] * 15, "text": WORDS[:30]})
    queries = pd.DataFrame({"_id": list(map(str, range(6))), "text": [WORDS[0], *WORDS[31:]]})
    qrels = {str(query): {str(7 * query + step): step for step in (1, 2, 3)} for query in range(5)}
    corpus.to_json("beir/corpus.jsonl", orient="records", lines=True)
    queries.to_json("beir/queries.jsonl", orient="records", lines=True)
    rows = "".join(f"{query}\t{item}\t{grade}\n" for query in qrels for item, grade in qrels[query].items())
    Path("beir/qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{rows}")
    Path("beir/qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\n5\t0\t1\n")

    theirs = SentenceTransformer(str(model))
    documents = theirs.encode_document((corpus["title"] + " " + corpus["text"]).str.strip().tolist())
    scores = theirs.similarity(theirs.encode_query(queries["text"].tolist()), documents).tolist()
    run = {str(query): dict(zip(corpus["_id"], row, strict=True)) for query, row in enumerate(scores)}
    del run["0"]["0"]  # that query is that document
    expected, result = trec_scores(qrels, run, (1, 10)), score_benchmark(model, "beir", run="ours.run")
    assert_each_query_agrees(result, expected)
    assert_each_query_agrees(
        result, trec_scores(qrels, pytrec_eval.parse_run(Path("ours.run").read_text().splitlines()), (1, 10))
    )

    queries.to_csv("queries.tsv", sep="\t", header=False, index=False)
    prompts = ["--query-prompt", "q ", "--document-prompt", "d "]
    assert results("benchmark", model, "beir", "--queries", "queries.tsv", *prompts) == result.as_dict()
    assert score_benchmark(model, "beir", split="train").query_ids.tolist() == ["5"]
    assert "one file of qrels for the dev split" in mirepr("benchmark", model, "beir", "--split", "dev").stderr


def test_a_benchmark_of_images_is_judged_by_file(clip):
    images, texts = by_transformers(clip, WORDS[:2])
    qrels = {"a": {"cat/1": 2, "dog/4": 1}, "b": {"sea_lion/0": 1, "absent": 1}}
    run = {
        query: {name[:-4]: x for name, x in zip(NAMES, row, strict=True)}
        for query, row in zip("ab", (texts @ images.T).tolist(), strict=True)
    }
    result = score_benchmark(clip, corpus="photos", queries=dict(zip("ab", WORDS, strict=False)), qrels=qrels)
    assert_each_query_agrees(result, trec_scores(qrels, run, (1, 10)))


def names_of(listing):
    return [row["match"] for row in listing.matches]


def test_a_sentence_searches_a_folder_a_zip_an_index_and_embeddings(clip):
    images, texts = by_transformers(clip, ["a cat"])
    scores, best = (images @ texts[0]).topk(4)
    found = search("photos", "a cat", model=clip, top=4, save_index="photos.index")
    assert names_of(found) == [NAMES[row] for row in best]
    assert [row["score"] for row in found.matches] == pytest.approx(scores.tolist(), abs=1e-5)
    assert names_of(search(shutil.make_archive("all", "zip", "photos"), "a cat", model=clip, top=4)) == names_of(found)
    embed(clip, "photos", out="photos.npz")
    for saved in ("photos.index", "photos.npz"):
        assert [row["match"] for row in results("search", saved, "a cat", "--top", 4)["matches"]] == names_of(found)
    assert names_of(search("photos.index", "a cat", threshold=float(scores[1:3].mean()))) == names_of(found)[:2]
    assert "different models" in mirepr("search", "photos.index", "a cat", "--model", tiny_clip("other", 1)).stderr


def test_a_photo_finds_its_copy_and_never_itself(clip):
    shutil.copy("photos/cat/2.png", "photos/dog/copy.png")
    search("photos", model=clip, save_index="photos.index")
    archive = shutil.make_archive("all", "zip", "photos")
    for gallery in ("photos", "photos.index", archive):
        for query in (
            "photos/cat/2.png",
            Path("photos/cat/2.png").resolve(),
            "cat/2.png",
            Image.open("photos/cat/2.png"),
        ):
            names = names_of(search(gallery, query, model=clip, top=99))
            assert (names[0], len(names), "cat/2.png" in names) == ("dog/copy.png", 18, False)
    outside = shutil.copy("photos/cat/2.png", "outside.png")
    assert set(names_of(search("photos.index", outside, top=2))) == {"cat/2.png", "dog/copy.png"}
    with pytest.raises(FileNotFoundError, match="neither a file"):
        search("photos.index", "absent.jpg")


def test_a_contact_sheet_shows_the_query_and_then_its_matches(clip):
    search("photos", model=clip, save_index="photos.index")
    found = search("photos.index", ["photos/cat/2.png", "$a$ 猫\n" * 99], top=3, sheet="sheet.png", out="found.csv")
    sheet = Image.open("sheet.png")
    for column, name in enumerate(["cat/2.png", *names_of(found)[:3]]):
        photo = Image.open(f"photos/{name}")
        middle = photo.resize((101, 101)).getpixel((50, 50))
        assert sheet.getpixel((90 + 170 * column, 90)) == pytest.approx(middle, abs=12)
    assert pd.read_csv("found.csv")["match"].tolist() == names_of(found)
    with pytest.raises(FileExistsError, match="would destroy"):
        search("photos", "a cat", model=clip, sheet="photos/dog/1.png", overwrite=True)


def test_a_threshold_lists_groups_of_near_duplicates(clip):
    for copy in ("cat/again.png", "dog/again.png"):
        shutil.copy("photos/cat/2.png", f"photos/{copy}")
    Image.open("photos/dog/0.png").save("photos/dog/0.jpg", quality=100, subsampling=0)
    arguments = ["search", "photos", "--model", clip, "--threshold", 0.9995]
    groups = [["cat/2.png", "cat/again.png", "dog/again.png"], ["dog/0.jpg", "dog/0.png"]]
    assert results(*arguments, "--sheet", "groups.png") == {"groups": groups}
    assert Image.open("groups.png").size == (10 + 3 * 170, 10 + 2 * 202)
    assert "dog/0.jpg" in mirepr(*arguments).stdout
