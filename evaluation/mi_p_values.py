"""How often `estimate_mi(...).p_value` is at most 0.05, with no dependence (the level) and with some (the power).

Where the default would train a network, the estimate is the Gaussian formula's, or for a series there is none. That
leaves the test's features and shuffles as they are. Beside it is Spearman's test, with
Bonferroni's correction over the columns.

python evaluation/mi_p_values.py
"""

import argparse
from pathlib import Path

import numpy as np
from reporting import cached_result, print_markdown
from scipy import stats
from scipy.signal import lfilter

from mirepr import estimate_mi
from mirepr.estimation import independence
from mirepr.estimation.observing import observe
from mirepr.estimation.result import Finding
from mirepr.messages import silenced

FORMULA = {"method": "gaussian"}


# Each takes a generator and a strength, which is 0 or 1, and gives x, y and the arguments of any estimate.
def line(random, strength):
    x, noise = random.standard_t(5, size=(2, 100))
    return x, 0.3 * strength * x + noise, {}


def wave(random, strength):
    x = random.uniform(-3, 3, 200)
    return x, 0.6 * strength * np.cos(2 * x) + random.normal(size=200), {}


def categories(random, strength):
    x, y = random.integers(5, size=(2, 200))
    return x.astype(str), np.where(random.random(200) < 0.17 * strength, 2 * x % 5, y).astype(str), {}


def product_among_five_columns(random, strength):
    x = random.normal(size=(300, 5))
    return x, 0.4 * strength * x[:, 0] * x[:, 1] + random.normal(size=300), FORMULA


def sixty_uneven_groups(random, strength):
    ids = np.repeat(np.arange(60), random.integers(2, 12, size=60))
    x, y = random.normal(size=(2, 60))[:, ids] + 0.3 * random.normal(size=(2, len(ids)))
    return x, 0.4 * strength * x + y, {"ids": ids, **FORMULA}


def series(random, strength, persistence=0.9):
    x, y = lfilter([1], [1, -persistence], random.normal(size=(2, 1000)))
    return x, 0.3 * strength * x + y, None


def slow_series(random, strength):
    return series(random, 3 * strength, 0.99)


def random_walks(random, strength):
    return series(random, 3 * strength, 1)


def given_a_category(random, strength):
    z, (x, y) = random.integers(4, size=300), random.normal(size=(2, 300))
    return x + z, 0.2 * strength * x + y + z % 2, {"given": z.astype(str)}


def given_a_number(random, strength):
    z, x, y = random.normal(size=(3, 300))
    return x + z**2, 0.25 * strength * x + y + z**2, {"given": z}


def given_five_numbers(random, strength):
    z, (x, y) = random.normal(size=(500, 5)), random.normal(size=(2, 500))
    shared = np.tanh(z.sum(1)) + z[:, 0] * z[:, 1]
    return x + shared, 0.2 * strength * x + y + shared, {"given": z, **FORMULA}


CASES = [line, wave, categories, product_among_five_columns, sixty_uneven_groups, series, slow_series, random_walks]
CASES += [given_a_category, given_a_number, given_five_numbers]


def p_value(x, y, options):
    if options is not None:
        return estimate_mi(x, y, **options).p_value
    data = observe([[x], [y]], None, 0, copies=None, serial=None).data
    return independence.p_value(data, Finding.nothing(), 0)


def rejections(name, strength, runs):
    draw, found = next(case for case in CASES if case.__name__ == name), []
    for seed in range(runs):
        x, y, options = draw(np.random.default_rng([strength, seed]), strength)
        columns = x.reshape(len(x), -1).T
        spearman = min(stats.spearmanr(column.astype(float), y.astype(float)).pvalue for column in columns)
        found.append([p_value(x, y, options), spearman * len(columns)])
    return (np.array(found) <= 0.05).mean(0).tolist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=200, help="samples for a level; a power takes a quarter as many")
    parser.add_argument("--out", type=Path, default=Path("runs/mi-p-values"), help="where results are kept")
    args, rows = parser.parse_args(), []
    with silenced():
        for case in CASES:
            level, power = (
                cached_result(args.out, rejections, name=case.__name__, strength=strength, runs=runs)
                for strength, runs in enumerate([args.runs, max(1, args.runs // 4)])
            )
            rows.append(
                [case.__name__.replace("_", " "), *(f"{x:.1%}" for x in (level[0], power[0], level[1], power[1]))]
            )
    print_markdown(["", "level", "power", "Spearman's level", "its power"], rows)
