"""From an emoji's picture to its name, with towers on a pretrained ResNet-50 and a pretrained text encoder.

--data holds the pictures, loose or zipped, and captions.csv with the columns file and name. It needs
sentence-transformers.

    python recipes/emoji.py --data path/to/emoji
"""

import re
from pathlib import Path

import numpy as np
from comparison import Embed, compare, embed_texts, parse_arguments
from matplotlib.figure import Figure
from scipy.sparse.csgraph import connected_components

import mirepr
from mirepr.arrays import unit_rows
from mirepr.data import Split
from mirepr.data.captions import read_captions
from mirepr.evaluation import Index, retrieval
from mirepr.training.loop.run_folder import Run
from mirepr.training.tasks.align.pairs_file import read_columns

SAME_PICTURE = 0.95  # a cosine between image features
GENDERED = r"\b(person|people|man|men|woman|women|boy|girl|male|female)\b"


def near_duplicate_groups(names: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """Joins emoji that look almost alike, or whose names differ only in gender or after a colon."""
    stems = np.array(
        [name if name.startswith("flag:") else re.sub(GENDERED, "", name.split(":")[0]).strip() for name in names]
    )
    unit = unit_rows(pictures)
    return connected_components((stems[:, None] == stems) | (unit @ unit.T > SAME_PICTURE))[1]


def draw_matches(
    run: Run, images: Split, names: np.ndarray, pictures: np.ndarray, texts: np.ndarray, path: Path
) -> None:
    """Twelve test pictures, evenly spaced from the best matched to the worst, each with its best three names."""
    model = mirepr.load_aligner(run)
    test = np.flatnonzero(read_columns(run)["split"] == "test")
    queries, gallery = model.embed_a(pictures[test]), model.embed_b(texts[test])
    cosines = queries @ gallery.T
    chosen = np.argsort((cosines > cosines.diagonal()[:, None]).sum(1))[np.linspace(0, len(test) - 1, 12).astype(int)]
    shown, found = test[chosen], Index(gallery, names[test]).search(queries[chosen], 3)

    figure = Figure(figsize=(11, 4.6))
    figure.suptitle("Held-out emoji from best matched to worst, with PMI in nats (the true name in bold)")
    figure.subplots_adjust(0.01, 0.02, 0.76, 0.9, wspace=3.2, hspace=0.2)
    for axes, row, matches, scores in zip(
        figure.subplots(4, 3).flat, shown, found.ids, model.pmi_of_cosine(found.scores), strict=True
    ):
        axes.imshow(images.picture(row))
        axes.set_axis_off()
        lines = [f"{score:4.1f}  {name:.34}" for name, score in zip(matches, scores, strict=True)]
        for line, (text, name) in enumerate(zip([*lines, f"({names[row]:.36})"], [*matches, None], strict=True)):
            if name or names[row] not in matches:
                style = {"weight": "bold"} if name in (names[row], None) else {}
                axes.text(1.1, 0.8 - 0.23 * line, text, transform=axes.transAxes, size=9, parse_math=False, **style)
    figure.savefig(path, dpi=100)


def main() -> None:
    args = parse_arguments(__doc__, "emoji")
    data = read_captions(args.data, args.data / "captions.csv", column="name")
    encoder = mirepr.create_encoder("resnet50.a1_in1k", pretrained=True, image_size=160)
    names, pictures = np.array(data.texts), mirepr.load_model(encoder).embed_images(data.images)
    texts, groups = embed_texts(names.tolist()), near_duplicate_groups(names, pictures)
    print(f"{len(names):,} emoji in {groups.max() + 1:,} groups, the largest of {np.bincount(groups).max()}")

    def score(embed_a: Embed, embed_b: Embed, rows: np.ndarray) -> dict[str, float]:
        result = retrieval(embed_a(pictures[rows]), embed_b(texts[rows]))
        return {"hit rate at 1": result.hit_rate[1], "at 10": result.hit_rate[10], "1:5 matching": result.matching[5]}

    compare(args, pictures, texts, score, lambda _: {"ids": groups})
    draw_matches(
        Run(args.out / f"align-{args.seeds[0]}"), data.images, names, pictures, texts, args.out / "matches.png"
    )


if __name__ == "__main__":
    main()
