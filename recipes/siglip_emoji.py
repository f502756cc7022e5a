"""SigLIP on the emoji and their names: mirepr's scores, and a check of some of them through transformers alone.

python recipes/siglip_emoji.py FOLDER

FOLDER has captions.csv and png.zip. With --checked 1870, every emoji is checked.
"""

import argparse
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from results import print_markdown
from transformers import AutoModel, AutoProcessor

from mirepr import load_model
from mirepr.evaluation import score_captions

MODEL, KS = "google/siglip-base-patch16-224", (1, 5, 10)


def on_white(file):
    image = Image.open(file).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


@torch.no_grad()
def through_transformers(folder, table):
    """R@k both ways, with none of mirepr's code."""
    model, processor, archive = (
        AutoModel.from_pretrained(MODEL),
        AutoProcessor.from_pretrained(MODEL),
        zipfile.ZipFile(folder / "png.zip"),
    )
    members, images, texts = {Path(name).name: name for name in archive.namelist()}, [], []
    for start in range(0, len(table), 25):
        part = table[start : start + 25]
        pictures = [on_white(archive.open(members[file])) for file in part["file"]]
        output = model(**processor(text=list(part["name"]), images=pictures, padding="max_length", return_tensors="pt"))
        images.append(output.image_embeds)
        texts.append(output.text_embeds)
    scores = torch.cat(images) @ torch.cat(texts).T
    ranks = [(each > each.diagonal()[:, None]).sum(1) for each in (scores, scores.T)]
    return [float((each < k).double().mean()) for each in ranks for k in KS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checked", type=int, default=200, help="How many emoji to embed again through transformers.")
    arguments = parser.parse_args()
    model, table = load_model(MODEL), pd.read_csv(arguments.folder / "captions.csv")
    some = table.iloc[np.sort(np.random.default_rng(0).permutation(len(table))[: arguments.checked])]

    def through_mirepr(captions, **options):
        result = score_captions(model, arguments.folder, captions, **options)
        return [each.hit_rate[k] for each in (result, result.reverse) for k in KS]

    rows = {
        f"all {len(table):,}": through_mirepr(table),
        "the same, with `--hubness queries`": through_mirepr(table, hubness="queries"),
        f"{len(some):,} at random": through_mirepr(some),
        "the same, through transformers alone": through_transformers(arguments.folder, some),
    }
    header = ["", *(f"{direction} R@{k}" for direction in ("image → text", "text → image") for k in KS)]
    print_markdown(header, [[name, *(f"{x:.3f}" for x in scores)] for name, scores in rows.items()])


if __name__ == "__main__":
    main()
