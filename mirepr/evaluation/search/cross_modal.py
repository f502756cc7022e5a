"""Scoring a model of images and text: on images with captions, and as a classifier with no training."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mirepr.arrays import unit_rows
from mirepr.data import Split, load_images
from mirepr.data.captions import Captions, read_captions
from mirepr.data.tables.frames import read_frame, read_lines
from mirepr.evaluation.search.from_files import File, check_outputs
from mirepr.evaluation.search.index import Index
from mirepr.evaluation.search.results import RetrievalResult
from mirepr.evaluation.search.retrieving import retrieval, whole_numbers
from mirepr.files import existing_paths
from mirepr.messages import tell
from mirepr.models.pretrained.loading import load_model
from mirepr.models.pretrained.model import Model

DEFAULT_TEMPLATE = "a photo of a {}."


def score_captions(
    model: Any,
    images: File | Captions,
    captions: Any = None,
    *,
    split: str = "auto",
    column: str | None = None,
    encoding: str | None = None,
    ks: Sequence[int] = (1, 5, 10),
    hubness: str | None = None,
    save: File | None = None,
    overwrite: bool = False,
    device: str = "auto",
) -> RetrievalResult:
    """How well each image finds its captions and, under `reverse`, each caption its image. R@k is `hit_rate[k]`.

    Args:
        model: Anything that `load_model` takes, and that embeds both images and text.
        images: A folder or a zip, or what `read_captions` returned.
        captions: COCO's JSON, a Karpathy split, or a table of file and caption. The default is the one in `images`.
        split: The split to score, or "all". The default is the test split, if the captions have one.
        column: The table's column of captions, if it is not named like "caption" or "text".
        encoding: Of a file of captions that is not UTF-8.
        ks: The cut-offs.
        hubness: The typical rows with which to correct for hubs: another split's name, or "queries" for the rows
            that are being scored.
        save: A .json file for each query's scores, which `compare_retrieval` reads.
        overwrite: Whether to replace that file if it exists.
        device: Where the model runs.

    >>> result = score_captions("google/siglip-base-patch16-224", "coco/", "dataset_coco.json")  # doctest: +SKIP
    >>> result.hit_rate[1], result.reverse.hit_rate[1]  # doctest: +SKIP
    """
    ks = whole_numbers(ks, "ks", 1)

    def read(part: str) -> Captions:
        if isinstance(images, Captions):
            raise ValueError("hubness can name a split only with a folder, and not with captions that are read already")
        return read_captions(images, captions, part, column, encoding=encoding)

    data = images if isinstance(images, Captions) else read(split)
    check_outputs([(save, ".json")], data.paths, overwrite)
    others = None if hubness in (None, "queries") else read(hubness)
    if others is not None and set(others.names.tolist()) & set(data.names.tolist()):
        raise ValueError(f"the {hubness} split has images that are being scored: to use those, give --hubness queries")
    loaded = _for_both(model, device)
    data = data.select(_is_unseen(data.images, loaded))

    def embedded(part: Captions) -> tuple[np.ndarray, np.ndarray]:
        return loaded.embed_images(part.images), loaded.embed_texts(part.texts)

    typical = embedded(others) if others else hubness
    ids = data.names, data.names[data.image_rows]
    result = retrieval(*embedded(data), *ids, ks, metric=loaded.metric, hubness=typical, leave_out=False)
    assert result.reverse is not None
    result = replace(result, reverse=replace(result.reverse, groups=data.image_rows))
    if save is not None:
        result.save(save, overwrite=overwrite)
    return result


@dataclass(frozen=True)
class ZeroShotResult:
    """Accuracy with no training.

    Attributes:
        top1: The share of images whose class is nearest. `top5` is the share with it among the nearest five.
        balanced_top1: The mean of `per_class`.
        interval: A 95% interval for `top1`.
        per_class: The top-1 accuracy of each class that has images.
        predictions: The nearest class for each image, under the image's name.
        retrieval: The same as retrieval of classes, with each image's scores, for `compare_retrieval`.
    """

    top1: float
    top5: float
    balanced_top1: float
    interval: tuple[float, float]
    per_class: dict[str, float]
    predictions: dict[Any, str] = field(repr=False)
    retrieval: RetrievalResult = field(repr=False)

    def as_dict(self) -> dict[str, Any]:
        scores = {name: getattr(self, name) for name in ("top1", "top5", "balanced_top1", "interval", "per_class")}
        return scores | {"images": self.retrieval.queries}


def zero_shot(
    model: Any,
    data: Any,
    templates: File | Sequence[File] = DEFAULT_TEMPLATE,
    *,
    names: Mapping[str, str] | File | None = None,
    label: str | None = None,
    save: File | None = None,
    overwrite: bool = False,
    device: str = "auto",
) -> ZeroShotResult:
    """Classify each image by the nearest class name, as in CLIP (Radford et al. 2021), and score that.

    Args:
        model: Anything that `load_model` takes, and that embeds both images and text.
        data: Labelled images, as `load_images` takes them. If there is a labelled test split, that is scored.
        templates: Sentences with {} for a class's name, or a file with one to a line. A class is the mean of its
            sentences' embeddings.
        names: The words to use for each class, as in ``{"n01440764": "tench"}``, or a table of those two columns.
            The default is the class's own name, with spaces for underscores.
        label: The column that holds the classes, if `data` is a table and it is not named like "label".
        save: A .json file for each image's scores, which `compare_retrieval` reads.
        overwrite: Whether to replace that file if it exists.
        device: Where the model runs.

    >>> zero_shot("google/siglip-base-patch16-224", "flowers/", "a photo of {}, a flower.").top1  # doctest: +SKIP
    """
    templates = [templates] if isinstance(templates, str | os.PathLike) else list(templates)
    sentences = _read_templates(templates)
    check_outputs([(save, ".json")], [data, names, *templates], overwrite)
    found = load_images(data, scale=(0, 255), label=label)
    images = (found.test if found.test is not None and found.test.is_labelled else found.train).labelled()
    if len(found.classes) < 2 or not len(images):
        raise ValueError(
            "zero-shot scores need labelled images of two or more classes, such as a folder for each class"
        )
    words = _class_words(found.classes, names or {})
    prompts = [sentence.replace("{}", word) for word in words for sentence in sentences]
    loaded = _for_both(model, device)
    images = images.select(_is_unseen(images, loaded))
    tell(f"Scoring {len(images):,} images against {len(words):,} classes, with prompts such as {prompts[0]!r}.")

    classes = unit_rows(loaded.embed_texts(prompts)).reshape(len(words), len(sentences), -1).mean(1)
    features, options = loaded.embed_images(images), {"both_directions": False, "leave_out": False, "matching": ()}
    result = retrieval(features, classes, images.labels, np.arange(len(words)), (1, 5), **options)  # type: ignore[arg-type]
    result = replace(result, query_ids=images.names, groups=None)
    if save is not None:
        result.save(save, overwrite=overwrite)

    hits = result.per_query["hit_rate@1"]
    per_class = {found.classes[code]: float(hits[images.labels == code].mean()) for code in np.unique(images.labels)}
    nearest = Index(classes, found.classes).search(features, 1).ids[:, 0]
    predictions = dict(zip(images.names.tolist(), nearest.tolist(), strict=True))
    balanced, interval = float(np.mean(list(per_class.values()))), result.intervals["hit_rate@1"]
    return ZeroShotResult(result.hit_rate[1], result.hit_rate[5], balanced, interval, per_class, predictions, result)


def _for_both(model: Any, device: str) -> Model:
    """Refused before the images are embedded, if it cannot embed the text too."""
    loaded = load_model(model, device)
    loaded.branch("image")
    loaded.branch("text")
    return loaded


def _is_unseen(images: Split, model: Model) -> np.ndarray:
    is_unseen = np.isin(images.digests, [] if model.trained_on is None else model.trained_on, invert=True)
    if is_unseen.sum() < min(2, len(images)):
        raise ValueError(f"{model.description} trained on these images, so they cannot score it: give others")
    if not is_unseen.all():
        tell(f"Left out the {np.count_nonzero(~is_unseen):,} images that {model.description} trained on.")
    return is_unseen


def _read_templates(templates: Sequence[File]) -> list[str]:
    lines = [line for each in templates for line in (read_lines(each) if existing_paths([each]) else [str(each)])]
    sentences = [re.sub(r"\{(c|label|class|name)\}", "{}", line) for line in lines]  # as other libraries write them
    for sentence in sentences or [""]:
        if "{}" not in sentence:
            raise ValueError(
                f"a template needs {{}} for the class's name, or is a file of such lines, got {sentence!r}"
            )
    return sentences


def _class_words(classes: list[str], names: Mapping[Any, str] | File) -> list[str]:
    if not isinstance(names, Mapping):
        table = read_frame(names, header=False, text=True).dropna()
        if table.shape[1] != 2:
            raise ValueError(f"{names} needs two columns, a class and its words, and has {table.shape[1]}")
        names = dict(table.to_numpy().tolist())
    words = {str(name): word for name, word in names.items()}
    if words and not words.keys() & set(classes):
        raise ValueError(
            f"names has none of the classes: it has {next(iter(words))!r}, and they include {classes[0]!r}"
        )
    return [words.get(name, name.replace("_", " ")) for name in classes]
