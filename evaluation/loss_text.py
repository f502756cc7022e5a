"""One training step of a text model on 16,384 pairs, beside sentence-transformers' cached loss.

The default model is a small BERT with random weights, so that a CPU can run it. Texts are random words: about 10 in
an anchor and 25 in a positive, in log-normal numbers. On a CPU, memory is measured as loss_memory.py does.

    python evaluation/loss_text.py [--device cuda] [--model sentence-transformers/all-MiniLM-L6-v2]
"""

import argparse
import multiprocessing
import random
import string
import tempfile
import time

import torch
from loss_memory import added_megabytes
from reporting import describe_hardware, print_markdown

from mirepr.adapters import SentenceTransformersLoss
from mirepr.hardware import choose_device


def save_small_model(folder):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(words), **shape)).save_pretrained(folder)


def random_texts(count, typical_length):
    draw = random.Random(typical_length)
    lengths = [min(126, 3 + int((typical_length - 3) * draw.lognormvariate(0, 0.5))) for _ in range(count)]
    return [" ".join(draw.choices(string.ascii_lowercase, k=length)) for length in lengths]


def measure(name, args):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
    from sentence_transformers.util import batch_to_device

    model = SentenceTransformer(args.model, device=str(args.device)).train()
    kinds = {
        "CachedMultipleNegativesRankingLoss": CachedMultipleNegativesRankingLoss,
        "mirepr": SentenceTransformersLoss,
    }
    loss = kinds[name](model, mini_batch_size=args.mini_batch_size)

    def batch(pairs):
        return [batch_to_device(model.preprocess(random_texts(pairs, length)), args.device) for length in (10, 25)]

    def step(columns):
        value = loss(columns, None)
        value.backward()
        values.append(value.item())  # which also waits for a GPU

    values, columns = [], batch(args.pairs)
    step(batch(2 * args.mini_batch_size))
    start = time.perf_counter()
    megabytes = added_megabytes(lambda: step(columns), args.device)
    return [name, f"{time.perf_counter() - start:.1f}", f"{megabytes:,.0f}", f"{values[-1]:.3f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto", type=choose_device)
    parser.add_argument("--model", help="a sentence-transformers model's name or folder")
    parser.add_argument("--pairs", type=int, default=16384)
    parser.add_argument("--mini-batch-size", type=int, default=32)
    parser.add_argument("--tiny", action="store_true", help="only check that the script runs, at a tiny size")
    args = parser.parse_args()
    args.pairs = 16 if args.tiny else args.pairs
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        if args.model is None:
            torch.manual_seed(0)
            save_small_model(folder)
            args.model = folder
        rows = pool.starmap(measure, [(name, args) for name in ("CachedMultipleNegativesRankingLoss", "mirepr")], 1)
    print(f"{args.pairs:,} pairs in mini-batches of {args.mini_batch_size}. {describe_hardware(args.device)}\n")
    print_markdown(["", "seconds", "MB added", "loss"], rows)


if __name__ == "__main__":
    main()
