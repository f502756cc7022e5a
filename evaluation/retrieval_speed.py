"""Time and memory of `retrieval` and `Index`, beside their peers in the same run, on the CPU.

python evaluation/retrieval_speed.py [ranks] [peers] [million] [indexes]
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from loss_memory import added_megabytes
from reporting import describe_hardware, median_seconds, print_markdown

from mirepr.evaluation import Index, retrieval
from mirepr.pairs.kernels import inner_products

CPU = torch.device("cpu")
PARTS = sys.argv[1:] or ["ranks", "peers", "million", "indexes"]


def captioned(images, captions_each, width, noise):
    torch.manual_seed(0)
    x, ids = torch.randn(images, width), torch.arange(images).repeat_interleave(captions_each)
    return F.normalize(x), F.normalize(x[ids] + noise * torch.randn(len(ids), width)), torch.arange(images), ids


def peers(x, y, x_ids, y_ids):
    def dense_argsort():
        scores = x @ y.T
        for matrix, own, other in ((scores, x_ids, y_ids), (scores.T, y_ids, x_ids)):
            (other[matrix.argsort(dim=1, descending=True)] == own[:, None]).nonzero()

    def metric_learning():
        """At k = 10, which is its quickest, and gives fewer metrics."""
        from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator

        calculator = AccuracyCalculator(
            ("precision_at_1", "mean_reciprocal_rank", "mean_average_precision"), k=10, device=CPU
        )
        return calculator.get_accuracy(x, x_ids, y, y_ids), calculator.get_accuracy(y, y_ids, x, x_ids)

    query_names, item_names = [f"q{row}" for row in range(len(x))], [f"d{row}" for row in range(len(y))]
    qrels = {name: {} for name in query_names}
    for row, owner in enumerate(y_ids.tolist()):
        qrels[query_names[owner]][item_names[row]] = 1 + row % 3

    slow = {"dense argsort": dense_argsort, "AccuracyCalculator": metric_learning}
    return {
        "retrieval": lambda: retrieval(x, y, x_ids, y_ids),
        "with judgements": lambda: retrieval(x, y, query_names, item_names, qrels=qrels),
        "one direction": lambda: retrieval(x, y, x_ids, y_ids, both_directions=False),
        **(slow if "peers" in PARTS else {}),
        "`x @ y.T`": lambda: x @ y.T,
        "tiled product": lambda: [inner_products(a, b).shape for a in x.split(1024) for b in y.split(1024)],
    }


def a_million():
    torch.manual_seed(0)
    gallery = torch.randn(1_000_000, 128)
    query_ids = torch.randperm(len(gallery))[:10_000]
    queries, started = gallery[query_ids] + 2 * torch.randn(10_000, 128), time.perf_counter()
    megabytes = added_megabytes(lambda: retrieval(queries, gallery, query_ids, torch.arange(len(gallery))), CPU)
    return f"10,000 × 1,000,000, D = 128, both ways: {time.perf_counter() - started:.1f} s, {megabytes:,.0f} MB added\n"


def indexes():
    torch.manual_seed(0)
    points = torch.randn(101_000, 24).tanh() @ torch.randn(24, 128)  # embeddings fill few of their dimensions
    queries, rows = points[:1000], []
    for kind in ("flat", "ivf", "hnsw"):
        started = time.perf_counter()
        index = Index(points[1000:], kind=kind)
        built = time.perf_counter() - started
        searched = median_seconds({kind: lambda index=index: index.search(queries)}, rounds=3)[kind]
        rows.append([kind, f"{built:.2g}", f"{searched:.2g}", f"{index.measure_recall(queries):.3f}"])
    print_markdown(["100,000 × 128", "build", "1,000 searches", "recall at 10"], rows)


def ranks():
    cases = {
        "5,000 × 25,000, D = 512": captioned(5000, 5, 512, noise=6),
        "the same, unrelated": captioned(5000, 5, 512, noise=1e3),
        "300 × 900, D = 64": captioned(300, 3, 64, noise=2),
        "100 × 20,000, D = 128, 200 relevant each": captioned(100, 200, 128, noise=4),
        "250 × 50,000, D = 384, 200 relevant each": captioned(250, 200, 384, noise=8),
    }
    times = {name: median_seconds(peers(*arrays), rounds=3, warm_up=False) for name, arrays in cases.items()}
    rows = [[name, *(f"{x:.3g}" for x in found.values())] for name, found in times.items()]
    print_markdown(["", *next(iter(times.values()))], rows)


def main():
    print(f"Seconds. {describe_hardware(CPU)}\n")
    if "ranks" in PARTS:
        ranks()
    if "million" in PARTS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            print(fresh_process.submit(a_million).result())
    if "indexes" in PARTS:
        indexes()


if __name__ == "__main__":
    main()
