"""The trees behind DCI: scikit-learn's default GradientBoostingClassifier, with every class's tree grown at once.

Faster boosting libraries split by another criterion, which moves the score. Here only the candidate splits
differ: a few hundred for each latent, in place of one between every two rows.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_ROUNDS, _DEPTH, _LEARNING_RATE = 100, 3, 0.1
_BINS = 512


def boosted_importances(train_x: np.ndarray, train_y: np.ndarray, test_x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's share of the squared error that the splits remove, and the class predicted for each test row."""
    classes, labels = np.unique(train_y, return_inverse=True)
    rows, count = len(labels), len(classes)
    bins = _Bins(train_x, test_x)
    targets = F.one_hot(torch.from_numpy(labels)).double()
    scores = targets.mean(0).log().repeat(rows + len(test_x), 1)
    importances = scores.new_zeros(train_x.shape[1])
    for _ in range(_ROUNDS):
        probabilities = scores[:rows].softmax(1)
        residuals = targets - probabilities
        nodes = torch.zeros(scores.shape, dtype=torch.long)  # where each row is in each class's tree
        for depth in range(_DEPTH):
            gains, columns, cuts = bins.best_splits(residuals.float(), nodes[:rows], 2**depth)
            importances.index_add_(0, columns.flatten(), gains.flatten().double())
            nodes = 2 * nodes + (bins.of_rows.gather(1, columns.gather(0, nodes)) > cuts.gather(0, nodes))
        slopes, curvatures = (
            scores.new_zeros(2**_DEPTH, count).scatter_add_(0, nodes[:rows], values)
            for values in (residuals, probabilities * (1 - probabilities))
        )
        newton_steps = (slopes / curvatures).where(curvatures > 1e-150, 0) * (count - 1) / count
        scores += _LEARNING_RATE * newton_steps.gather(0, nodes)
    return (importances / importances.sum()).nan_to_num(0).numpy(), classes[scores[rows:].argmax(1).numpy()]


class _Bins:
    def __init__(self, train_x: np.ndarray, test_x: np.ndarray) -> None:
        rows, self.width = train_x.shape
        self.count = min(_BINS, rows)
        # Finer towards the ends, where trees cut off single rows.
        shares = (1 - np.cos(np.linspace(0, np.pi, self.count + 1)[1:-1])) / 2
        below = np.arange(rows - 1) if rows <= _BINS else (shares * (rows - 1)).astype(int)
        ordered = np.sort(train_x.astype(np.float64), axis=0)
        edges = (ordered[below] + ordered[below + 1]) / 2
        every_row = np.concatenate([train_x, test_x])
        self.of_rows = torch.from_numpy(np.column_stack(list(map(np.searchsorted, edges.T, every_row.T))))
        cells, order = (self.of_rows[:rows] + self.count * torch.arange(self.width)).flatten().sort()
        self.members, self.starts = (
            order // self.width,
            torch.searchsorted(cells, torch.arange(self.width * self.count)),
        )

    def best_splits(self, residuals: Tensor, nodes: Tensor, node_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each node of each class's tree: the fall in squared error, the column, and the last bin on the left."""
        inside = residuals.new_zeros(len(nodes), node_count, nodes.shape[1]).scatter_(1, nodes[:, None], 1)
        sums, sizes = (self._running_totals(values) for values in (inside * residuals[:, None], inside))
        whole, size = sums[:, -1:], sizes[:, -1:]
        excess = sums - sizes * (whole / size.clamp_min(1))
        balance = sizes * (size - sizes)
        gains = excess.square_().mul_(size).div_(balance.clamp_min(1)).mul_(balance.clamp_max_(1))
        best, place = gains.flatten(0, 1).max(0)
        return best, place // self.count, place % self.count

    def _running_totals(self, values: Tensor) -> Tensor:
        by_bin = F.embedding_bag(self.members, values.flatten(1), self.starts, mode="sum")
        return by_bin.view(self.width, self.count, *values.shape[1:]).cumsum_(1)
