"""Small paired data, and settings under which `align` and `audit` are quick."""

import numpy as np

SMALL = {"hidden": 32, "dim": 16, "epochs": 6, "lr": 0.01, "weight_decay": 0.1, "device": "cpu", "progress": False}
TOWERS = SMALL | {"blend": False}


def paired(rows, noise=0.1, seed=0):
    """Two views of four hidden causes, on very different scales."""
    random, mixing = np.random.default_rng(seed), np.random.default_rng(99)
    causes = random.normal(size=(rows, 4))
    a, b = (causes @ mixing.normal(size=(4, width)) + noise * random.normal(size=(rows, width)) for width in (7, 5))
    return 1000 * a + 5000, np.column_stack([np.tanh(b / 3) / 100, np.ones(rows)])
