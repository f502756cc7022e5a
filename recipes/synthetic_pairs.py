"""`align` beside tuned CCA on made-up pairs: linear and not, few and many, narrow and wide.

Each side is a view of the same hidden causes, with noise and with causes of its own. 1,000 more pairs are the test.

    python recipes/synthetic_pairs.py
"""

from functools import partial

import numpy as np
from comparison import Embed, compare, parse_arguments

from mirepr.evaluation import retrieval

TEST_PAIRS, OWN_CAUSES = 1000, 8
# The training pairs, the two widths, the shared causes, the noise's SD, and what else is done to a view.
TASKS = {
    "100 linear, 32 by 32": (100, (32, 32), 8, 0.7, None),
    "300 linear, 1,024 by 512": (300, (1024, 512), 16, 3.0, None),
    "500 linear, columns in unlike units": (500, (200, 100), 16, 1.2, "units"),
    "8,000 linear, 96 by 64": (8000, (96, 64), 48, 1.5, None),
    "200 nonlinear, 256 by 128": (200, (256, 128), 4, 1.0, "waves"),
    "3,000 nonlinear, 64 by 48": (3000, (64, 48), 8, 0.5, "waves"),
}


def draw_pairs(pairs: int, widths: tuple[int, int], causes: int, noise: float, change: str | None) -> list[np.ndarray]:
    random, rows = np.random.default_rng(pairs), pairs + TEST_PAIRS
    shared, views = random.normal(size=(rows, causes)), []

    def mixed(x: np.ndarray, width: int) -> np.ndarray:
        return x @ random.normal(size=(x.shape[1], width)) / x.shape[1] ** 0.5

    for width in widths:
        seen = 2**0.5 * np.sin(2 * mixed(shared, 64) + random.uniform(0, 7, 64)) if change == "waves" else shared
        own = mixed(random.normal(size=(rows, OWN_CAUSES)), width)
        view = mixed(seen, width) + own + noise * random.normal(size=(rows, width))
        views.append(view * (10 ** random.uniform(-2, 2, width) if change == "units" else 1))
    return views


def score(a: np.ndarray, b: np.ndarray, embed_a: Embed, embed_b: Embed, rows: np.ndarray) -> dict[str, float]:
    result = retrieval(embed_a(a[rows]), embed_b(b[rows]))
    return {"hit rate at 1": result.hit_rate[1], "MRR": result.mrr}


def main() -> None:
    args = parse_arguments(__doc__, "synthetic_pairs", has_data=False)
    for name, task in TASKS.items():
        a, b = draw_pairs(*task)
        compare(args, a, b, partial(score, a, b), lambda _: {"test": slice(TEST_PAIRS)}, f"{name}-")


if __name__ == "__main__":
    main()
