"""`decision.*`: the rule, its cuts and their promises, and what the verdict says of them."""

import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, results, stored, write_table
from scipy.special import softmax
from scipy.stats import binom

from calib_lightning import UserError, load, save
from calib_lightning.analysis import AbstentionSettings, HeldOut, fit_cut, fit_decisions, fit_guarantee
from calib_lightning.analysis.advice import advise
from calib_lightning.base import format_override, load_preset
from calib_lightning.runs import (
    CLEAN,
    HOLDOUT,
    VALIDATION,
    Decision,
    DecisionSettings,
    MemoryRecords,
    PredictorInfo,
    Record,
    ReportSubject,
)
from calib_lightning.tasks.composing import compose_command
from experiments.cut_simulation import PROMISES, SEPARATION, SHARE, broken_promises, draw

ABSTENTION = AbstentionSettings(**load_preset("abstention"))
FOUR = ["ok", "crack", "dent", "sea lion"]
SHARES = np.array([0.4, 0.1, 0.2, 0.3])


def rule(classes=("good", "bad"), shares=(1 - SHARE, SHARE), **settings):
    return Decision.of(DecisionSettings(**settings), list(classes), np.array(shares))


@pytest.mark.parametrize("positives", [58, 59, 100, 250])
def test_a_sensitivitys_cut_is_tongs_order_statistic(positives):
    log_odds = np.random.default_rng(0).normal(size=positives)
    record = Record(CLEAN, "", np.arange(positives), np.ones(positives, int), np.c_[0 * log_odds, log_odds], {}, {})
    fitted = fit_cut(rule(sensitivity=0.95), HeldOut(record, record), 0.95)
    allowed = [k for k in range(positives) if binom.cdf(k, positives, 0.05) <= 0.05]
    if not allowed:
        assert (fitted.certified.basis, fitted.needed) == ("none", 59)
    else:
        assert fitted.certified.log_odds_cut == pytest.approx(np.sort(log_odds)[max(allowed)], abs=2e-4)
        assert (fitted.certified.answers(record.log_probs) == 0).sum() == max(allowed)


@pytest.mark.parametrize("promise", ["sensitivity", "specificity"])
def test_ties_fall_on_the_safe_side_of_a_cut(promise):
    labels = np.arange(400) % 2
    record = Record(CLEAN, "", np.arange(400), labels, np.log(np.full((400, 2), 0.5)), {}, {})
    decision = fit_cut(rule(**{promise: 0.9}), HeldOut(record, record), 0.95).certified
    assert set(decision.answers(record.log_probs)) == {int(promise == "sensitivity")}


@pytest.mark.slow
@pytest.mark.parametrize("promise", PROMISES, ids=str)
@pytest.mark.parametrize("case", [(False,), (True,), (False, True)], ids=["independent", "groups", "no validation"])
def test_a_cut_breaks_its_promise_no_more_often_than_it_allows(promise, case):
    rates = broken_promises(300, promise, *case)
    assert rates["has a cut"] > 0.7 and rates["falls short"] <= 0.075  # 5%, and two standard errors.


def test_the_simulation_catches_a_cut_that_ignores_groups():
    assert broken_promises(200, PROMISES[0], is_grouped=True, ignores_groups=True)["falls short"] > 0.1


def test_costs_and_prevalence_give_the_answer_of_least_expected_cost():
    probs = np.random.default_rng(0).dirichlet(np.ones(4), 500)
    decision = rule(FOUR, SHARES, costs={"Crack": 10}, prevalence={"crack": 0.01, "dent": 0.29})
    prior = np.array([0.4, 0.01, 0.29, 0.3])
    moved = probs * prior / SHARES
    moved /= moved.sum(axis=1, keepdims=True)
    expected_costs = moved @ (np.array([1, 10, 1, 1])[:, None] * (1 - np.eye(4)))
    assert decision.prior == pytest.approx(prior)
    assert np.exp(decision.move(np.log(probs))) == pytest.approx(moved)
    assert (decision.answers(np.log(probs)) == expected_costs.argmin(axis=1)).all()


def test_several_positive_classes_share_a_prevalence_and_a_side_of_the_cut():
    decision = rule(FOUR, SHARES, positive=["dent", "crack"], prevalence=0.03)
    assert decision.prior == pytest.approx([0.97 * 4 / 7, 0.01, 0.02, 0.97 * 3 / 7])
    decision = rule(FOUR, SHARES, positive=["dent", "crack"]).model_copy(update={"log_odds_cut": np.log(0.25)})
    probs = np.array([[0.7, 0.06, 0.15, 0.09], [0.4, 0.1, 0.05, 0.45]])
    assert decision.answers(np.log(probs)).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sensitivity": 0.9}, "needs decision.positive="),
        ({"prevalence": 0.1}, "needs decision.positive="),
        ({"positive": "rust"}, "names 'rust', and the classes are"),
        ({"positive": FOUR}, "every class"),
        ({"costs": [1, 2]}, "has 2 values"),
        ({"prevalence": {"ok": 0.7, "dent": 0.3}}, "add up to 1"),
    ],
)
def test_settings_that_do_not_fit_the_classes_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        rule(FOUR, SHARES, **settings)


def test_names_can_be_typed_as_they_are_and_as_we_suggest_them():
    costs = {"sea lion": 2, "a,b": 0.5}
    words = ["decision.positive=défaut (léger)", *shlex.split(format_override("decision.costs", costs))]
    values = compose_command(words).values["decision"]
    assert (values["positive"], values["costs"]) == ("défaut (léger)", costs)
    assert compose_command(["decision.positive=[a,b]"]).values["decision"]["positive"] == ["a", "b"]


@pytest.mark.slow
def test_a_risk_holds_for_a_decisions_own_answers_at_its_prevalence():
    generator = np.random.default_rng(0)
    decision = rule(costs={"bad": 30}, prevalence=0.1)
    population = decision.in_use(draw(generator, 300_000, False)[0])
    assert population.labels.mean() == pytest.approx(0.1, abs=0.003)
    risks = []
    for _ in range(200):
        held_out = HeldOut(draw(generator, 300, False)[0], draw(generator, 600, False)[0])
        threshold = fit_guarantee(held_out, ABSTENTION, decision).threshold
        accepted = population.uncertainties["one_minus_confidence"] <= (threshold or 0)
        risks.append(1 - population.correct[accepted].mean() if threshold else np.nan)
    assert np.isfinite(risks).mean() > 0.9 and np.mean(np.array(risks) > 0.05) <= 0.08


def records_with(decision, holdout=400, spoil=lambda log_probs: log_probs):
    generator = np.random.default_rng(1)
    records = MemoryRecords()
    records.describe(ReportSubject("", "", ["good", "bad"], "", training_counts=[70, 30], decision=decision))
    model = PredictorInfo("sgd", "")
    for condition, size in {VALIDATION: 200, HOLDOUT: holdout, CLEAN: 800}.items():
        record, _ = draw(generator, size, False)
        log_probs = spoil(record.log_probs) if condition == CLEAN else record.log_probs
        records.save(model, Record(condition, "", record.ids, record.labels, log_probs, record.uncertainties, {}))
    records.register([model])
    return records, model


@pytest.mark.parametrize(
    ("case", "advice", "basis"),
    [
        ({}, "ship", "guaranteed"),
        ({"holdout": 100}, "not_yet", "none"),
        (
            {"spoil": lambda log_probs: np.log(softmax(log_probs + np.array([SEPARATION, 0]), axis=1))},
            "do_not_ship",
            "none",
        ),
    ],
)
def test_the_advice_follows_the_cut(case, advice, basis):
    records, model = records_with({"sensitivity": 0.95}, **case)
    fitted = fit_decisions(records, 0.95)["sgd"]
    assert (advise(records, model, None, ABSTENTION, fitted).advice, fitted.shipped.basis) == (advice, basis)


def test_a_decision_that_costs_as_much_as_a_constant_is_not_shipped():
    records, model = records_with({"costs": {"bad": 1e9}})
    advice = advise(records, model, None, ABSTENTION, fit_decisions(records, 0.95)["sgd"])
    assert (advice.advice, advice.reasons) == ("do_not_ship", ["its mistakes cost no less than always answering 'bad'"])


@pytest.fixture(scope="module")
def screen(tmp_path_factory, calib):
    """A run on 600 images of two classes, a quarter of them positive, with a cut for a sensitivity of 80%."""
    folder = tmp_path_factory.mktemp("screen")
    rows = write_table(folder, 600, classes=["good", "good", "bad", "good"], noise=90, size=8)
    rows.drop(columns="patient").to_csv(folder / "labels.csv", index=False)
    words = [*TINY, "data=csv", f"data.root={folder / 'labels.csv'}", "data.limit_train=null", "data.limit_test=null"]
    words += ["method=sgd", "data.shift=0", "data.slice_columns=camera", "corruption=gaussian_noise"]
    words += ["corruption.severities=5", "decision.sensitivity=0.8", "decision.prevalence=0.05"]
    calib(*words, f"out={folder / 'run'}", figures="built")
    return folder


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def test_a_screen_says_in_counts_what_its_table_says(screen):
    summary = summary_of(screen / "run")
    decision = summary["decision"]
    table = results(screen / "run").set_index(["predictor", "shift"])
    row = table.loc[summary["predictor"], "clean"]
    assert (summary["advice"], decision["positive"], decision["basis"]) == ("ship", "bad", "guaranteed")
    assert decision["sensitivity"] == pytest.approx(row["sensitivity"])
    flagged = 50 * row["sensitivity"] + 950 * (1 - row["specificity"])
    assert decision["flagged_per_1000"] == pytest.approx(flagged, rel=1e-5)
    assert row["precision_positive"] == pytest.approx(50 * row["sensitivity"] / flagged, rel=1e-5)
    assert table[["auroc_low", "average_precision_high"]].notna().all(axis=None)
    assert pd.read_csv(screen / "run/slices.csv")["sensitivity_low"].notna().all()
    assert not summary["abstention"]["guaranteed"] and "It defers nothing" in " ".join(summary["sentences"])


def test_predictions_are_those_that_were_tested(screen, tmp_path):
    summary = summary_of(screen / "run")
    record = stored(screen / "run", summary["predictor"])
    bundle = load(save(load(screen / "run/bundles" / summary["predictor"]), tmp_path / "copy"))
    predictions = bundle.label([screen / f"images/{row:04}.png" for row in record.ids])
    is_flagged = predictions["label"] == "bad"
    assert is_flagged.equals(predictions["prob_bad"] >= summary["decision"]["cut"])
    assert is_flagged[record.labels == 0].mean() == pytest.approx(summary["decision"]["sensitivity"])
    assert predictions["prob_bad"].to_numpy() == pytest.approx(
        np.exp(bundle.decision.move(record.log_probs))[:, 0], abs=1e-4
    )
    assert not predictions["abstain"].any() and set(predictions["set"]) <= {"", "bad", "good", "bad|good"}


def test_a_report_can_change_the_decision_and_remembers_it(screen, tmp_path, calib, refusal):
    run = shutil.copytree(screen / "run", tmp_path / "run")
    assert "set decision.sensitivity=null" in refusal("task=report", f"runs={run}", "decision.specificity=0.9")
    assert "names 'rust'" in refusal("task=report", f"runs={run}", "decision.positive=rust")
    calib(
        "task=report", f"runs={run}", "decision.sensitivity=null", "decision.prevalence=null", "decision.costs={bad:9}"
    )
    calib("task=report", f"runs={run}")
    assert {key: summary_of(run)["decision"][key] for key in ("cut", "basis")} == {"cut": 0.1, "basis": "costs"}
    assert load(run / "bundles/sgd").decision.costs == [9, 1]


def test_another_site_gets_a_cut_of_its_own(screen, tmp_path):
    rows = write_table(tmp_path, 300, seed=1, classes=["good", "good", "bad", "good"], noise=120, size=8)
    rows.drop(columns="patient").to_csv(tmp_path / "labels.csv", index=False)
    bundle = load(screen / "run/bundles/sgd")
    there = bundle.recalibrate(tmp_path / "labels.csv")
    assert there.decision.basis == "guaranteed" and there.decision.log_odds_cut != bundle.decision.log_odds_cut
    assert there.decision.prior_ratio == pytest.approx(bundle.decision.prior_ratio)
    with pytest.raises(UserError, match=r"No cut can promise a sensitivity of 99%.*that takes 299"):
        bundle.recalibrate(tmp_path / "labels.csv", sensitivity=0.99)


@pytest.mark.parametrize("cut", [None, -1.0])
def test_a_bundle_decides_as_the_analysis_does(screen, cut):
    bundle = load(screen / "run/bundles/sgd")
    bundle.classes = FOUR
    bundle.decision = rule(FOUR, SHARES, positive=["crack", "dent"], costs={"dent": 3}).model_copy(
        update={"log_odds_cut": cut}
    )
    log_probs = torch.randn(300, 4, generator=torch.Generator().manual_seed(0)).mul(3).log_softmax(1)
    prediction = type(bundle.predict(torch.zeros(1, 3, 8, 8)))(log_probs, {})
    assert (bundle.answers(prediction).numpy() == bundle.decision.answers(log_probs.numpy())).all()


def test_class_weights_find_a_rare_class():
    """A class of 5% that lies two standard deviations from the other."""
    generator = np.random.default_rng(0)
    values = generator.normal(size=5000) + 2
    log_probs = np.log(softmax(np.c_[0 * values, 2 * values - 2 + np.log(0.05 / 0.95)], axis=1))
    plain, weighted = (
        Decision.of(DecisionSettings(costs=costs), ["a", "b"], np.array([0.95, 0.05]), [1, 19])
        for costs in (False, None)
    )
    assert plain.answers(log_probs).mean() < 0.35 and weighted.answers(log_probs).mean() > 0.8


def test_class_weights_become_the_runs_costs(calib, tmp_path):
    calib(*TINY, "method=sgd", "trainer.max_epochs=1", "training.class_weights=[9,1,1,1,1,1,1,1,1,1]", "out=run")
    costs = load("run/bundles/sgd").decision.costs
    assert costs[0] / costs[1] == pytest.approx(9)
    classes = pd.read_csv("run/per_class.csv").query("predictor == 'sgd'").set_index("class")
    assert classes.at[0, "recall"] >= classes.at[0, "accuracy"] and classes["recall"].ne(classes["accuracy"]).any()


def test_a_comparison_has_each_predictors_rates_at_its_own_cut(screen, calib):
    calib("task=report", f"runs={screen / 'run'}", "out=compared", "report.resamples=50", "report.baseline=sgd")
    compared = pd.read_csv("compared/comparison.csv").query("suite == 'clean images'").set_index("predictor")
    own = results(screen / "run").query("shift == 'clean'").set_index("predictor")
    for metric in ("auroc", "sensitivity", "specificity"):
        assert compared[metric].to_dict() == pytest.approx(own[metric].to_dict())
    assert compared.at["sgd+temperature", "auroc_difference"] == pytest.approx(0, abs=1e-6)
