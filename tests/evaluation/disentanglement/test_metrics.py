import numpy as np
import pytest
import torch
from scipy.special import digamma
from sklearn.ensemble import GradientBoostingClassifier

from mirepr.evaluation import dci, factorvae_score, infomec, mig, plot_information, plot_selectivity, sap
from mirepr.evaluation.disentanglement.boosting import boosted_importances

SIZES = (3, 4, 5)


def encode(factors, seed=0):
    """One latent for the first factor, two that mix the others, and one of noise."""
    mixing = np.array([[2, 0, 0, 0], [0.2, 1.5, 0.9, 0], [0, 0.5, -1.2, 0]])
    return factors @ mixing + 0.4 * np.random.default_rng(seed).normal(size=(len(factors), 4))


@pytest.fixture(scope="module")
def codes():
    factors = np.random.default_rng(0).integers(SIZES, size=(3000, 3))
    return encode(factors), factors


def test_scores_agree_with_disent(codes):
    from disent import metrics
    from disent.dataset import DisentDataset
    from disent.dataset.data import GroundTruthData

    class Factors(GroundTruthData):
        factor_names, factor_sizes, img_shape = ("a", "b", "c"), SIZES, (1, 1, 3)

        def _get_observation(self, index):
            return torch.tensor(self.idx_to_pos(index))

    np.random.seed(0)
    random = np.random.default_rng(1)
    theirs = DisentDataset(Factors()), lambda x: torch.from_numpy(encode(x.cpu().numpy(), random))
    factors = random.integers(SIZES, size=(15_000, 3))
    ours = encode(factors), factors
    assert mig(*ours).score == pytest.approx(metrics.metric_mig(*theirs)["mig.discrete_score"], abs=0.02)
    assert sap(*ours).score == pytest.approx(metrics.metric_sap(*theirs)["sap.score"], abs=0.02)
    votes = metrics.metric_factor_vae(*theirs, num_train=100, num_eval=100, num_variance_estimate=60)
    assert factorvae_score(*ours).score == pytest.approx(votes["factor_vae.eval_accuracy"], abs=0.02)
    found, expected = dci(*codes), metrics.metric_dci(*theirs, num_train=2000, num_test=1000)
    assert found.score == pytest.approx(expected["dci.disentanglement"], abs=0.03)
    assert found.completeness == pytest.approx(expected["dci.completeness"], abs=0.03)
    assert found.informativeness == pytest.approx(expected["dci.informativeness_test"], abs=0.02)


def test_the_trees_are_scikit_learns(codes):
    x, y = codes[0][:400], codes[1][:400, 1]
    expected = GradientBoostingClassifier(random_state=0).fit(x, y)
    importances, predictions = boosted_importances(x, y, codes[0][400:])
    np.testing.assert_allclose(importances, expected.feature_importances_, atol=0.005)
    assert (predictions == expected.predict(codes[0][400:])).mean() > 0.98


@pytest.mark.parametrize("metric", [mig, dci, factorvae_score])
def test_perfect_codes_score_one_and_constant_ones_zero(metric, codes):
    factors = codes[1][:900]
    assert metric(torch.tensor(factors[:, ::-1] * -3.0), factors).score > 0.98
    assert metric(np.ones((900, 3)), factors).score == 0


def test_factors_may_be_constant_continuous_or_text(codes):
    latents, factors = codes
    named = np.column_stack([np.full(len(factors), "same"), np.array(list("abcde"))[factors]])
    result = mig(latents, named)
    assert (result.score, result.factors) == (mig(latents, factors).score, [1, 2, 3])
    continuous = np.random.default_rng(0).random((5000, 2))
    assert mig(continuous, continuous).score > 0.85
    with pytest.raises(ValueError, match="a row for each of the 3000"):
        mig(latents, factors[:-1])


def test_plots_show_the_active_latents_and_keep_names_as_text(codes, tmp_path):
    latents, names = codes[0] * [1, 1, 1, 0], ["x", "y", r"$\broken$"]
    figure = plot_selectivity(latents, codes[1], names, tmp_path / "selectivity.png")
    assert [axes.get_title() for axes in figure.axes] == ["position", names[2], "", "", "", ""]
    np.testing.assert_allclose(figure.axes[0].images[0].get_array()[0], [0, 2, 4], atol=0.1)
    figure = plot_information(latents, codes[1], names, tmp_path / "information.svg")
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), mig(latents, codes[1]).matrix)


@pytest.mark.parametrize("metric", [mig, dci])
def test_a_latent_that_has_died_is_inactive_unless_all_are_as_small(metric):
    factors = np.random.default_rng(0).integers(5, size=(600, 2))
    assert metric(np.column_stack([1e-9 * factors[:, 0], factors]), factors).matrix[0].max() == 0
    assert metric(np.column_stack([1e-9 * factors[:, 0], factors]), factors).score > 0.97
    assert metric(1e-9 * factors, factors).score > 0.97


def test_infomec_follows_its_definition():
    factors = np.random.default_rng(0).integers(SIZES, size=(300, 3))
    latents = np.column_stack([encode(factors), 1e-3 * factors[:, 0]])

    def information(latent, factor, k=10):
        """Ross's estimator, one row at a time."""
        total = 0
        for value, label in zip(latent, factor, strict=True):
            distances = np.abs(latent - value)
            radius = np.sort(distances[factor == label])[k]
            total += digamma(k) - digamma((factor == label).sum()) - digamma((distances < radius).sum())
        return max(0, digamma(len(latent)) + total / len(latent))

    entropies = [-sum(p * np.log(p) for p in np.bincount(factor) / 300) for factor in factors.T]
    shares = [[information(z, s) / h for s, h in zip(factors.T, entropies, strict=True)] for z in latents.T[:4]]
    rows = [row for row in shares if sum(row)]
    modularity = (sum(max(row) / sum(row) for row in rows) + (4 - len(rows)) / 3) / 4
    compactness = np.mean([max(column) / sum(column) for column in zip(*shares, strict=True)])

    def least_cross_entropy(factor):
        inputs = torch.tensor((latents - latents.mean(0)) / latents.std(0))
        layer = torch.nn.Linear(5, factor.max() + 1).double()
        optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=200, line_search_fn="strong_wolfe")

        def loss():
            optimizer.zero_grad()
            (value := torch.nn.functional.cross_entropy(layer(inputs), torch.tensor(factor))).backward()
            return value

        optimizer.step(loss)
        return loss().item()

    result = infomec(latents, factors)
    assert result.modularity == pytest.approx((modularity - 1 / 3) / (1 - 1 / 3), abs=2e-3)
    assert result.compactness == pytest.approx((compactness - 1 / 4) / (1 - 1 / 4), abs=2e-3)
    explained = [1 - least_cross_entropy(s) / h for s, h in zip(factors.T, entropies, strict=True)]
    assert result.explicitness == pytest.approx(np.mean(explained), abs=5e-3)
