"""Files and data frames: keys, names and categories, and the functions that cover a whole table."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from shell import mirepr, results
from sklearn.feature_selection import SelectFdr, SelectKBest

from mirepr import estimate_mi, mi_matrix, mi_scores, rank_columns
from mirepr.estimation.plots import plot_ranking


def patients(seed=0, rows=300):
    random = np.random.default_rng(seed)
    age, dose, noise = random.normal(size=(3, rows))
    ward = random.integers(4, size=rows)
    columns = {"age": age, "dose": dose, "ward": np.array(["north", "east", "south", "west"])[ward]}
    return pd.DataFrame(
        {"image_id": [f"p{row}" for row in range(rows)], **columns, "outcome": dose + ward % 2 + noise / 2}
    )


@pytest.mark.parametrize(
    ("seed", "features", "method"),
    [
        (0, ["dose"], "auto"),
        (1, ["ward", "dose"], "auto"),
        (2, ["age", "dose", "ward"], "auto"),
        (3, ["ward"], "gaussian"),
    ],
)
def test_the_order_of_keyed_rows_and_of_columns_and_the_names_of_categories_change_nothing(seed, features, method):
    table, random = patients(seed), np.random.default_rng(seed)
    options = {"steps": 20} if method == "auto" else {}
    plain = estimate_mi(table[["image_id", *features]], table[["image_id", "outcome"]], method=method, **options)
    names = dict(zip(["north", "east", "south", "west"], random.permutation(list("abcd")), strict=True))
    x, y = (table.replace(names).sample(frac=1, random_state=random, ignore_index=True) for _ in range(2))
    other = estimate_mi(x[[*features[::-1], "image_id"]], y[["outcome", "image_id"]], method=method, **options)
    assert plain.mi > 0.02
    assert other.as_dict() == plain.as_dict()


def test_the_order_of_rows_that_share_ids_changes_nothing():
    table = patients().assign(patient=np.arange(300) // 3)
    first, second = (
        estimate_mi(rows.dose, rows.outcome, ids=rows.patient, method="ksg")
        for rows in (table, table.sample(frac=1, random_state=0))
    )
    assert first == second


def test_a_column_that_names_patients_makes_groups(caplog):
    random = np.random.default_rng(0)
    patient = random.permutation(1000) // 10
    x, y = random.normal(size=(2, 100))[:, patient] + 0.05 * random.normal(size=(2, 1000))
    table = pd.DataFrame({"patient": patient, "x": x, "y": y})
    assert estimate_mi(table[["patient", "x"]], y, method="ksg").mi < 0.1
    assert "same 'patient'" in caplog.text
    grouped, ungrouped = (rank_columns(table, "y", method="ksg", id=id).mi["x"] for id in (None, ""))
    assert grouped < 0.1 < 0.5 < ungrouped


def test_files_are_joined_by_key_and_the_columns_are_told(tmp_path, caplog):
    table = patients()
    table[["image_id", "dose", "age"]].rename(columns={"age": "target"}).to_csv(tmp_path / "x.csv", index=False)
    table[["image_id", "outcome"]][::-1].to_csv(tmp_path / "y.csv", index=False)
    result = estimate_mi(tmp_path / "x.csv", tmp_path / "y.csv")
    assert result.mi == pytest.approx(estimate_mi(table.dose, table.outcome).mi, abs=0.01)
    assert "not used" in caplog.text and "target" in caplog.text and "joined" in caplog.text
    assert results("estimate", tmp_path / "x.csv", tmp_path / "y.csv") == result.as_dict()


def test_a_column_on_both_sides_is_left_out_of_the_wider(tmp_path):
    patients()[["dose", "outcome"]].to_csv(path := tmp_path / "both.csv", index=False)
    wildcard, named = (results("estimate", path, path, "--features", x, "--features=outcome") for x in ("*", "dose"))
    assert wildcard == named


def test_pmi_takes_columns_by_name():
    table = patients()
    result = estimate_mi(table[["age", "dose"]], table.outcome, method="gaussian")
    swapped = table[["dose", "age"]].rename(columns=str.upper)
    assert np.array_equal(result.pmi(swapped, table.outcome), result.pmi(table[["age", "dose"]], table.outcome))


def test_dates_and_pandas_categories_work():
    table = patients()
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta((table.dose * 1e7).round(), unit="s")
    plain = estimate_mi(table.dose, table.outcome).mi
    assert estimate_mi(dates, table.outcome).mi == estimate_mi(dates.to_numpy(), table.outcome).mi == plain
    assert estimate_mi(pd.qcut(table.dose, 4), table.dose).mi == pytest.approx(math.log(4), abs=0.05)


def test_scores_serve_scikit_learns_selectors():
    table = patients().drop(columns=["image_id", "ward"]).rename(columns={"age": "id"})
    x, y = table[["id", "dose"]], table.outcome
    expected = [estimate_mi(x[name].to_numpy(), y).mi for name in x]
    for form in (x, x.to_numpy(), sparse.csr_matrix(x.to_numpy())):
        assert mi_scores(form, y).tolist() == expected
    assert mi_scores(x, y.sample(frac=1, random_state=0)) == pytest.approx(expected, abs=1e-3)
    for selector in (SelectKBest(mi_scores, k=1), SelectFdr(lambda x, y: mi_scores(x, y, p_values=True))):
        assert selector.fit(x, y).get_support().tolist() == [False, True]


def test_threads_change_no_score(monkeypatch):
    x = np.random.default_rng(0).normal(size=(5000, 4))
    expected = [estimate_mi(column, x.sum(1)).mi for column in x.T]
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
    assert mi_scores(x, x.sum(1)).tolist() == expected


def test_a_matrix_leaves_out_missing_values_pair_by_pair():
    table = patients()
    table.loc[:99, "age"], table.loc[50:119, "ward"] = np.nan, None
    matrix = mi_matrix(table)
    assert list(matrix) == ["age", "dose", "ward", "outcome"]
    assert matrix.equals(matrix.T)
    assert (
        matrix.loc["ward", "outcome"] == estimate_mi(*(table.dropna(subset="ward")[x] for x in ("ward", "outcome"))).mi
    )
    assert matrix.attrs["rows"]["age"] == {"age": 200, "dose": 200, "ward": 180, "outcome": 200}
    assert matrix.loc["ward", "ward"] == pytest.approx(math.log(4), abs=0.02)
    assert np.isnan(matrix.loc["age", "age"])


def test_a_ranking_counts_gaps_and_corrects_its_p_values():
    table = patients().assign(rare=np.r_[np.arange(10), np.full(290, np.nan)], same=1)
    table.loc[:9, "dose"] = np.nan
    with pytest.warns(UserWarning, match="no estimate for rare .too few rows"):
        ranking = rank_columns(table, "outcome")
    assert list(ranking.index[[0, 1, -1]]) == ["dose", "ward", "rare"]
    assert ranking.loc["dose", ["rows", "missing"]].tolist() == [290, 10]
    tested = ranking.dropna().sort_values("p_value")
    holm = [min(1, max((4 - i) * tested.p_value.iloc[i] for i in range(last + 1))) for last in range(4)]
    assert tested.corrected_p.tolist() == pytest.approx(holm)
    assert list(ranking.index[ranking.corrected_p < 0.05]) == ["dose", "ward"]
    assert [label.get_text() for label in plot_ranking(ranking).axes[0].get_yticklabels()] == list(ranking.index[:4])


def test_a_ranking_can_hold_columns_fixed():
    table = patients(rows=1000).assign(proxy=lambda rows: rows.dose + rows.age)
    assert rank_columns(table, "outcome", features="proxy").corrected_p["proxy"] < 0.01
    ranking = rank_columns(table, "outcome", features="proxy,ward", given="dose")
    assert list(ranking.index[ranking.corrected_p < 0.01]) == ["ward"]


def test_the_command_ranks_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = patients().assign(seen=lambda rows: pd.Timestamp("2020-01-01") + pd.to_timedelta(rows.dose, unit="D"))
    table.rename(columns={"age": "=age$"}).to_csv("table.csv", sep=";", decimal=",", index=False)
    found = results("estimate", "table.csv", "--target", "outcome", "--plot", "ranking.png", "--out", "ranking.csv")
    assert [row["column"] for row in found["columns"]] == ["dose", "seen", "ward", "=age$"]
    assert found["columns"][0] == json.loads(json.dumps(rank_columns(table, "outcome").reset_index().iloc[0].to_dict()))
    assert pd.read_csv("ranking.csv").column.iloc[-1] == "'=age$"
    assert (tmp_path / "ranking.png").read_bytes().startswith(b"\x89PNG")
    assert "95% interval" in mirepr("estimate", "table.csv", "--target", "outcome").stdout
    for arguments, message in [
        ([], "either two files, or one table and --target"),
        (["--target", "outcom"], "no column 'outcom'"),
        (["--target", "outcome", "--plot", "ranking.png"], "exists"),
        (["--target", "outcome", "--out", "table.csv", "--overwrite"], "would destroy the input"),
    ]:
        done = mirepr("estimate", "table.csv", *arguments)
        assert (done.exit_code, message in done.stderr) == (1, True), done.stderr
