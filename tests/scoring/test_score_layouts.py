"""`task=score` gives the right numbers or a question, and the setting that it suggests is the answer."""

import gzip
import re
import shlex
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import CONF, results
from hydra.core.override_parser.overrides_parser import OverridesParser
from scipy.special import softmax

from calib_lightning.base import UserError, format_override, limits, memory
from calib_lightning.scoring import ScoreSettings, read_predictions
from calib_lightning.tables import find_better_class_order

DEFAULTS = yaml.safe_load((CONF / "config.yaml").read_text())["score"]
WORDS = ["cat", "dog", "bird", "NA", "sea lion", "bée", "plane", "top", "file", "x-ray", "pear", "None"]


def simulate(classes, rows=120, seed=0):
    generator, labels = np.random.default_rng(seed), np.arange(rows) % classes
    generator.shuffle(labels)
    return generator.normal(size=(rows, classes)) + 3 * np.eye(classes)[labels], labels


LOGITS, LABELS = simulate(3)
PROBS, NAMES = softmax(LOGITS, 1), np.array(WORDS[:3])
BINARY_LOGITS, BINARY_LABELS = simulate(2)
BINARY = softmax(BINARY_LOGITS, 1)


def table(values, headers, **others):
    return pd.DataFrame(
        values, columns=[headers.format(k) for k in range(values.shape[1])] if isinstance(headers, str) else headers
    ).assign(**others)


def read(predictions, labels=None, **settings):
    def path(name, content):
        if isinstance(content, pd.DataFrame | pd.Series):
            content.to_csv(name, index=False)
            return Path(name)
        return content and Path(content)

    return read_predictions(path("f.csv", predictions), path("y.csv", labels), ScoreSettings(**DEFAULTS | settings))


def assert_right(found, probs=PROBS, labels=LABELS, tolerance=1e-6):
    np.testing.assert_allclose(found.of_true_class(), probs[np.arange(len(labels)), labels], atol=tolerance)
    np.testing.assert_allclose(np.sort(np.exp(found.log_probs)), np.sort(probs), atol=tolerance)
    assert not found.warnings


def assert_answers(found, probs=PROBS, labels=LABELS):
    np.testing.assert_allclose(np.exp(found.log_probs[:, 0]), probs.max(1))
    assert ((found.labels == 0) == (probs.argmax(1) == labels)).all()


def suggestions(message):
    """Each setting in a message, as a shell and Hydra would take it."""
    typed = [shlex.split(each)[0] for each in re.findall(r"'score\.\w+=[^']+'|score\.\w+=[\w-]+", message)]
    parsed = OverridesParser.create().parse_overrides(typed)
    return [{each.key_or_group.removeprefix("score."): each.value()} for each in parsed]


def question(*files, **settings):
    with pytest.raises(UserError) as error:
        read(*files, **settings)
    return suggestions(str(error.value))


def test_other_columns_are_no_classes():
    rows = np.arange(120)
    found = read(pd.DataFrame({"fold": rows % 5, "epoch": 10, "y_true": BINARY_LABELS, "y_prob": BINARY[:, 1]}))
    assert_right(found, BINARY, BINARY_LABELS)
    assert "in column 'y_prob'" in found.reading and "Passed over: 'fold', 'epoch'" in found.reading
    assert_right(read(table(LOGITS, "logit_{}", label=LABELS, logit_max=LOGITS.max(1))))
    assert_right(read(table(LOGITS, "logit_{}", label=LABELS, logit_max=LOGITS.max(1)), columns="logit_*"))
    assert_right(
        read(pd.concat([pd.DataFrame({"fold": 0 * rows, "lr": 1e-3}), table(PROBS, NAMES, label=LABELS)], axis=1))
    )
    assert_right(read(table(LOGITS, NAMES, fold=rows % 5, label=NAMES[LABELS])))
    assert_right(read(pd.concat([table(LOGITS, "logit_{}"), table(PROBS.round(2), "prob_{}", label=LABELS)], axis=1)))


@pytest.mark.parametrize(
    "content",
    [
        table(LOGITS, "logit_{}", label=LABELS, logit_aux=LOGITS.mean(1)),
        pd.concat([table(PROBS, "prob_{}", label=LABELS), table(2 * LOGITS, "logit_{}")], axis=1),
        table(LOGITS, "z{}", label=LABELS),
        table(PROBS, "prob_{}", label=LABELS + 1),
        table(PROBS, ["p1", "p2", "p3"], label=LABELS),
        table(PROBS, "prob_{}", label=np.array(["a, b", "c (d)", "true"])[LABELS]),
        table(PROBS, "prob_{}", label=LABELS, target=PROBS.argmax(1)),
        table(np.c_[LOGITS, np.arange(120)], "{}", label=LABELS),
    ],
)
def test_the_first_setting_that_a_question_names_answers_it(content):
    assert_right(read(content, **question(content)[0]))


@pytest.mark.parametrize(
    "content",
    [
        pd.DataFrame({"label": BINARY_LABELS, "fold": np.arange(120) % 5, "epoch": np.arange(120) - 7}),
        pd.DataFrame({"label": BINARY_LABELS, "loss": 2 * BINARY[:, 0], "seconds": 3 * BINARY[::-1, 0]}),
        pd.DataFrame({"label": BINARY_LABELS, "score_blur": BINARY[:, 0], "score_light": BINARY[::-1, 0]}),
        table(LOGITS, NAMES, loss=PROBS[:, 0], label=NAMES[LABELS]),
        table(-np.sort(-PROBS), "prob_{}", label=LABELS),
    ],
)
def test_what_nothing_proves_is_asked(content):
    with pytest.raises(UserError, match=r"score\.columns="):
        read(content)


def test_a_headers_name_beats_its_place():
    assert_right(
        read(table(BINARY[:, ::-1], ["prob_positive", "prob_negative"], label=BINARY_LABELS)), BINARY, BINARY_LABELS
    )
    assert_right(read(table(BINARY, "prob_{}", label=BINARY_LABELS == 1)), BINARY, BINARY_LABELS)
    assert_right(
        read(table(BINARY, ["Class1", "Class2"], truth=[f"Class{k + 1}" for k in BINARY_LABELS])), BINARY, BINARY_LABELS
    )
    assert_right(
        read(table(BINARY[:, ::-1], [".pred_1", ".pred_0"], label=BINARY_LABELS), columns=[".pred_1", ".pred_0"]),
        BINARY,
        BINARY_LABELS,
    )
    named, order = table(PROBS, [f"prob_{name}" for name in NAMES]), ["bird", "cat", "dog"]
    assert_right(read(named.assign(label=NAMES[LABELS]), classes=order))
    assert_right(read(named.assign(label=(LABELS + 1) % 3), classes=order))
    assert_right(read(table(PROBS[:, ::-1], ["p_2", "p_1", "p_0"], label=NAMES[LABELS]), classes=list(NAMES)))
    assert_right(
        read(table(BINARY[:, :1], ["prob_cat"], label=BINARY_LABELS), classes=["cat", "dog"]), BINARY, BINARY_LABELS
    )
    with pytest.raises(UserError, match="'dog' in another place"):
        read(named.assign(label=LABELS), classes=["dog", "cats", "birds"])


def test_any_space_within_a_name_is_a_space():
    Path("f.csv").write_text(
        "true_label,pred_label,confidence\nsea\u00a0lion,sea lion,0.9\ncat,sea  lion,0.8\ncat,cat,0.7\n", "utf-8"
    )
    found = read("f.csv")
    assert (found.classes, found.labels.tolist()) == (["cat", "sea lion"], [0, 1, 0])


def test_rankings():
    ranks = np.argsort(-PROBS)
    values = table(np.take_along_axis(PROBS, ranks, 1), "prob_{}", label=LABELS)
    assert_right(read(pd.concat([table(ranks, "index_{}"), values], axis=1)))
    assert_right(read(pd.concat([table(NAMES[ranks], "class_{}"), values.assign(label=NAMES[LABELS])], axis=1)))
    top = pd.concat(
        [table(ranks[:, :2], "top{}_label"), table(-np.sort(-PROBS)[:, :2], "top{}_prob", label=LABELS)], axis=1
    )
    assert_answers(read(top))


def test_answers_that_count_from_another_number():
    logits, labels = simulate(12)
    probs = softmax(logits, 1)
    content = pd.DataFrame({"true_label": labels + 1, "pred_label": probs.argmax(1), "confidence": probs.max(1)})
    assert question(content) == [{"label_offset": 1}]
    assert_answers(read(content, label_offset=1), probs, labels)
    assert "another order" in read(content, label_offset=0).warnings[0]


def test_a_confidence_that_is_too_low_for_an_answer():
    content = pd.DataFrame({"label": BINARY_LABELS, "pred": BINARY.argmax(1), "confidence": BINARY[:, 1]})
    positive, confirmed = question(content)
    assert_right(read(content, **positive), BINARY, BINARY_LABELS)
    assert "too low for the best of 2 classes" in read(content, **confirmed).warnings[0]


def test_probabilities_a_little_over_one():
    probs = np.vstack([np.eye(3)[LABELS[:30]], PROBS[30:]])
    assert_right(read(table(probs + 1e-5, "p_{}", label=LABELS)), probs, tolerance=1e-4)


@pytest.mark.parametrize("named", [False, True])
def test_another_order_of_the_classes_gets_a_warning_with_its_remedy(named):
    logits, labels = simulate(12, 240)
    order = sorted(range(12), key=str)
    content = table(logits[:, order], [f"logit_{WORDS[k]}" for k in order] if named else "logit_{}", label=labels)
    (warning,) = read(content).warnings
    assert_right(read(content, **suggestions(warning)[0]), softmax(logits, 1), labels)


def test_the_other_class_or_an_offset_gets_a_warning_with_its_remedy():
    content = pd.DataFrame({"label": BINARY_LABELS, "prob": BINARY[:, 0]})
    assert_right(read(content, **suggestions(read(content).warnings[0])[0]), BINARY, BINARY_LABELS)
    logits = np.c_[LOGITS, np.full(120, -9.5)]
    content = table(logits, "logit_{}", label=LABELS + 1)
    assert_right(read(content, **suggestions(read(content).warnings[0])[0]), softmax(logits, 1))


@pytest.mark.parametrize(("classes", "rows"), [(2, 10), (3, 40), (10, 100), (1000, 1000)])
def test_answers_at_random_suggest_no_other_order(classes, rows):
    generator = np.random.default_rng(0)
    assert (
        sum(bool(find_better_class_order(*generator.integers(classes, size=(2, rows)), classes)) for _ in range(50))
        <= 1
    )


def test_files_are_joined_on_what_they_share():
    rows, names = np.random.default_rng(0).permutation(120), [f"im{row}.jpg" for row in range(120)]
    predictions, truth = table(PROBS, "p_{}"), pd.DataFrame({"label": LABELS})
    for ours, theirs in (
        ({"image_name": names},) * 2,
        ({"img": names}, {"name": names}),
        ({"patient": np.arange(120) // 4, "slice": np.arange(120) % 4},) * 2,
        ({"fold": 1, "image_name": names},) * 2,
    ):
        labels = truth.assign(**theirs).iloc[rows]
        assert_right(read(predictions.assign(**ours), labels))
        assert_right(read(predictions.assign(**ours).reset_index(), labels.reset_index(drop=True).reset_index()))
    assert_right(read(predictions.assign(fold=rows % 5), truth.assign(fold=rows % 5)))
    files = predictions.assign(img=names), truth.assign(name=[name[:-4] for name in names])
    assert question(*files) == [{"by_row": True}]
    assert_right(read(*files, by_row=True))


def test_labels_as_pandas_saves_them():
    np.save("p.npy", PROBS)
    assert_right(read("p.npy", pd.Series(LABELS)))
    assert_right(read("p.npy", pd.Series(NAMES[LABELS], name="species"), classes=list(NAMES)))
    pd.Series(LABELS).to_csv("indexed.csv")
    assert_right(read(pd.DataFrame(PROBS), "indexed.csv"))
    files = pd.Series(BINARY[:, 1]), pd.Series(BINARY_LABELS)
    assert_right(read(*files, **question(*files)[0]), BINARY, BINARY_LABELS)


def test_one_hot_labels():
    one_hot = np.eye(3, dtype=int)[LABELS]
    np.save("p.npy", PROBS), np.save("y.npy", one_hot), np.savez("a.npz", logits=LOGITS, labels=one_hot)
    assert_right(read("p.npy", "y.npy"))
    assert_right(read("a.npz"))
    assert_right(read(table(PROBS, NAMES), table(one_hot[:, ::-1], NAMES[::-1])))
    assert_right(read(pd.concat([table(PROBS, NAMES), pd.get_dummies(NAMES[LABELS], prefix="y_true")], axis=1)))
    one_hot[5] = 1
    with pytest.raises(UserError, match=r"row 7 of y\.csv must have a single 1"):
        read("p.npy", table(one_hot, "{}"))


def test_members_probabilities_are_averaged():
    members = LOGITS + np.random.default_rng(0).normal(size=(5, 120, 3))
    np.save("y.npy", LABELS)
    for axis in range(3):
        np.save("p.npy", np.moveaxis(members, 0, axis))
        settings = question("p.npy", "y.npy")[0] if axis == 2 else {}
        assert_right(found := read("p.npy", "y.npy", **settings), softmax(members, 2).mean(0))
        assert "5 members" in found.reading
    np.savez("a.npz", probs=softmax(members[:, :5], 2), labels=LABELS[:5])
    assert question("a.npz") == [{"member_axis": 0}]
    assert_right(read("a.npz", member_axis=0), softmax(members[:, :5], 2).mean(0), LABELS[:5])


def test_more_formats(monkeypatch):
    content = table(PROBS, ["NA", "EU", "AS"], label=np.array(["NA", "EU", "AS"])[LABELS])
    content.to_excel("a.xlsx", startrow=2, startcol=1)
    content.to_csv("a.csv.gz", index=False)
    content.to_json("a.jsonl", orient="records", lines=True)
    content.to_json("a.json")
    pd.DataFrame({"logits": LOGITS.tolist(), "label": LABELS}).to_json("b.jsonl.gz", orient="records", lines=True)
    torch.save({"logits": torch.tensor(LOGITS, requires_grad=True), "labels": LABELS.tolist(), "epoch": 3}, "a.pt")
    for name in ("a.xlsx", "a.csv.gz", "a.jsonl", "a.json", "b.jsonl.gz", "a.pt"):
        assert_right(read(name))
        Path(f"cut_{name}").write_bytes(Path(name).read_bytes()[:300])
        with pytest.raises(UserError, match=f"cannot read cut_{name}"):
            read(f"cut_{name}")
    torch.save(torch.tensor(LOGITS).bfloat16(), "p.pt"), torch.save(torch.tensor(LABELS), "y.pt")
    assert_right(read("p.pt", "y.pt"), tolerance=0.01)

    with pd.ExcelWriter("two.xlsx") as book:
        content.to_excel(book, sheet_name="Run 1"), content.head().to_excel(book, sheet_name="notes")
    assert_right(read("two.xlsx", **question("two.xlsx")[0]))
    monkeypatch.setattr(limits, "TEXT_BYTES", 100_000)
    Path("bomb.csv.gz").write_bytes(gzip.compress(b"0," * 100_000))
    with pytest.raises(UserError, match="limit of 100,000 bytes"):
        read("bomb.csv.gz")


def test_a_csv_of_ten_thousand_columns():
    logits, labels = np.random.default_rng(0).normal(size=(3, 10_000)), np.array([5, 9999, 0])
    found = read(table(logits, "logit_{}", label=labels))
    assert_right(found, softmax(logits, 1), labels)
    assert "columns 'logit_0' to 'logit_9999'" in found.reading


@pytest.mark.slow
def test_scoring_holds_few_copies_of_the_values(calib, monkeypatch):
    monkeypatch.setattr(memory, "_VALUES", 2**14)
    logits, labels = simulate(1000, 1000)
    np.save("p.npy", logits.astype(np.float32)), np.save("y.npy", labels)
    command = ["task=score", "file=p.npy", "labels=y.npy", "report.resamples=20"]
    calib(*command, "out=warm")
    tracemalloc.start()
    calib(*command, "out=run")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3.5 * logits.nbytes
    brier = np.square(softmax(logits, 1) - np.eye(1000)[labels]).sum(1).mean()
    assert results(Path("run")).brier[0] == pytest.approx(brier)


def test_a_suggested_setting_survives_the_shell_and_hydra():
    names = ["a b", "it's", 'say "hi"', "null", "007", "1e3", "x,y", "[z]", "$(ls)", "é", "-1"]
    (typed,) = shlex.split(format_override("score.classes", names))
    assert OverridesParser.create().parse_overrides([typed])[0].value() == names


STEMS = ["prob_{}", "P({})", "p_{}", "y_prob_{}", "prob_class_{}", "{}_prob", ".pred_{}", "prediction_{}", "score {}"]
STEMS += ["class_{}", "{}", "logit_{}", "logits[{}]", "{} logit", "resnet_{}", "out{}"]
SPELLINGS = [str, str.upper, " {} ".format]


def random_file(generator):
    """A table whose headers tie each column to its class, the truth about it, and any settings that go with it."""

    def pick(options):
        return options[generator.integers(len(options))]

    classes = pick([2, 2, 3, 5, 12])
    logits, labels = simulate(classes, 60, generator.integers(2**31))
    probs, stem, first = softmax(logits, 1), pick(STEMS), pick([0, 0, 1])
    numbers, words = [str(k + first) for k in range(classes)], list(generator.permutation(WORDS)[:classes])
    pairs = [["False", "True"], ["no", "yes"], ["negative", "positive"], ["0", "1"]]
    counted = [str(k) for k in range(classes)]
    ways = [(numbers, numbers, None), (words, words, None), (words, counted, words), (numbers, words, words)]
    ways += [(numbers, [str(k + 1 - first) for k in range(classes)], None), (numbers, words, None)]
    headers, names, given = pick(ways + [(pick(pairs), pick(pairs), None)] * 3 * (classes == 2))
    spell = pick(SPELLINGS + ["{}.0".format] * names[0].isdigit())
    values = (
        logits
        if "logit" in stem
        else pick([probs, probs, np.log(probs), 100 * probs, logits][: 4 if "p" in stem.lower() else 5])
    )
    columns = dict(zip(map(stem.format, headers), values.T, strict=True))
    columns[pick(["label", "y_true", "Target", "True Label"])] = [spell(names[k]) for k in labels]
    extras = {
        **{"fold": np.arange(60) % 5, "epoch": 10, "lr": 0.001, "path": [f"{row}.png" for row in range(60)]},
        **{"loss": -np.log(probs[range(60), labels]), "entropy": -(probs * np.log(probs)).sum(1)},
        **{"pred": np.array(names)[probs.argmax(1)], "confidence": probs.max(1), "correct": probs.argmax(1) == labels},
        **{stem.format("max"): values.max(1), "score": probs.max(1), "x": generator.normal(size=60)},
    }
    columns |= {name: extras[name] for name in generator.permutation(list(extras))[: pick([0, 1, 2, 4])]}
    return pd.DataFrame(columns)[generator.permutation(list(columns))], probs, labels, given


def test_any_file_gives_the_right_numbers_or_a_question():
    generator, outcomes = np.random.default_rng(0), []
    for _ in range(400):
        content, probs, labels, given = random_file(generator)
        try:
            found = read(content, classes=given)
        except UserError as error:
            assert "score." in str(error)
            outcomes.append(False)
            continue
        (assert_right if found.log_probs.shape[1] > 1 else assert_answers)(found, probs, labels)
        outcomes.append(True)
    assert 0.6 < np.mean(outcomes) < 0.9
