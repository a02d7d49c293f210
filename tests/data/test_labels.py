"""Labels and tables as people keep them: the right classes or a question, and never other classes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, random_images, request, write_folders, write_parquet, write_table
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder

from calib_lightning import evaluate
from calib_lightning.base import UserError
from calib_lightning.data import find_images, read_labelled
from calib_lightning.tables import match_names

# Each class, with other spellings that mean it. No two of them may ever become one.
SPELLINGS = {
    "sea lion": ["Sea_Lion", "sea-lion", "SEA LION"],
    "seal": ["Seal"],
    "1": ["01"],
    "1,000": [],
    "1.000": [],
    "042": ["42"],
    "1.5": [],
    "15": [],
    "A": ["a"],
    "A-": ["a-"],
    "A+": [],
    "C++": ["c++"],
    "E.Coli": ["e coli"],
    "кошка": ["Кошка"],
}


@pytest.fixture
def files():
    Path("images").mkdir()
    for number in range(12):
        Image.new("L", (8, 8), number).save(f"images/{number:02}.png")
    return [f"images/{number:02}.png" for number in range(12)]


def read(*settings, root="labels.csv"):
    source = find_images(request("data=csv", f"data.root={root}", *settings).data)["train"]
    return [source.classes[label] for label in source.labels]


def as_layout(layout, names, files):
    """Writes an image for each name, and returns the path with the names in the order of their images."""
    classes = sorted(set(names))
    pixels, labels = random_images(len(names), 2)[0], np.array([classes.index(name) for name in names])
    path = Path(f"set{len(list(Path().glob('set*')))}")
    if layout == "folders":
        write_folders(path, pixels, labels, classes)
        return path, sorted(names)
    if layout == "parquet":
        write_parquet(path := path.with_suffix(".parquet"), pixels, labels, classes)
        return path, names
    table = pd.DataFrame({"path": files[: len(names)], "label": names})
    if layout == "one-hot":
        table = table[["path"]].join(pd.get_dummies(table.label, dtype=int))
    table.to_csv(path := path.with_suffix(".csv"), index=False, sep=";" if layout == "semicolons" else ",")
    return path, names


@pytest.mark.parametrize("layout", ["commas", "semicolons", "one-hot", "folders", "parquet"])
def test_any_spelling_in_any_layout_gives_its_own_class_or_none(files, layout):
    generator = np.random.default_rng(0)
    for _ in range(25):
        present, known = (list(generator.permutation(list(SPELLINGS))[:count]) for count in (6, 10))
        meaning = {str(generator.choice([name, *SPELLINGS[name]])): name for name in present}
        path, names = as_layout(layout, 2 * list(meaning), files)
        table = request("data=csv").data.table(path.absolute())
        source = read_labelled(table, [*map(str, known)], ["train"], 0, "input").source
        expected = [known.index(meaning[name]) if meaning[name] in known else -1 for name in names]
        assert source.labels.tolist() == expected, (names, known)


def test_a_name_that_fits_two_classes_fits_none():
    assert match_names(["cat", "CAT", "Cat", "tinca tinca"], ["cat", "Cat", "tench, Tinca tinca"]) == [0, -1, 1, 2]


@pytest.mark.parametrize(
    "names", [["1", "5", "1,000", "5,000"], ["007", "042"], ["Paris, France", "Lyon, France"], ["1.5", "2.5"]]
)
def test_labels_keep_their_spelling(files, names):
    path, expected = as_layout("commas", names * 2, files)
    assert read(root=path) == expected


@pytest.mark.parametrize(
    ("names", "answer"),
    [
        (["042", "42"], "data.classes=['042','42']"),
        (["COVID-19", "ARDS", "COVID-19, ARDS"], "data.labels_as_written=true"),
        (["a|b", "b|c", "a|c"], "data.labels_as_written=true"),
        (["[0.02, 0.82]", "[0.5, 0.5]"], "data.labels_as_written=true"),
        (["0", "0.33", "1"], "data.labels_as_written=true"),
    ],
)
def test_doubtful_labels_are_a_question_with_an_answer(files, names, answer):
    path, expected = as_layout("commas", names * 2, files)
    with pytest.raises(UserError, match=answer.partition("=")[0]):
        read(root=path)
    data = request("data=csv", f"data.root={path}", answer).data
    source = find_images(data)["train"]
    assert [source.classes[label] for label in source.labels] == expected


def test_two_ones_in_a_row_are_named(files):
    pd.DataFrame({"file": files[:3], "age": [30, 41, 1], "a": [1, 0, 1], "b": [0, 1, 1]}).to_csv(
        "labels.csv", index=False
    )
    with pytest.raises(UserError, match=r"row 4 .* single 1"):
        read()


def test_another_encoding_is_named_and_can_be_set(files, caplog, refusal):
    pd.DataFrame({"path": files[:2], "label": ["кошка", "собака"]}).to_csv("labels.csv", index=False, encoding="cp1251")
    assert read("data.encoding=cp1251") == ["кошка", "собака"] and "UTF-8" not in caplog.text
    read()
    assert "windows-1252" in caplog.text and "data.encoding" in caplog.text
    assert "no encoding" in refusal("data.encoding=klingon")


@pytest.mark.parametrize("folder", ["/Users/someone/project/images/", "C:\\Users\\someone\\images\\"])
def test_another_machines_paths_are_found(files, folder):
    pd.DataFrame({"path": [folder + Path(each).name for each in files], "label": ["a", "b"] * 6}).to_csv("labels.csv")
    assert read() == read("data.image_folder=images") == ["a", "b"] * 6


def test_a_table_needs_no_header(files):
    Path("labels.csv").write_text("".join(f"{file} {'ab'[row % 2]}\n" for row, file in enumerate(files)))
    assert read() == ["a", "b"] * 6
    Path("labels.csv").write_text("".join(f"{file}  {row % 2}.0       mono\n" for row, file in enumerate(files)))
    with pytest.raises(UserError, match=r"column_1 \(0.0\)"):
        read()
    assert read("data.label_column=column_1") == ["0", "1"] * 6


def test_a_header_may_end_in_an_empty_cell_and_a_file_may_be_in_two_groups(files):
    rows = [f"{file},{'ab'[row % 2]},p{row // 2},{'note' * (row == 7)}" for row, file in enumerate(files)]
    Path("labels.csv").write_text("\n".join(["path,label,patient,", *rows, f"{files[0]},a,p5,"]))
    groups = find_images(request("data=csv", "data.root=labels.csv").data)["train"].groups
    assert read() == ["a", "b"] * 6 and len(set(groups)) == 5 and groups[0] == groups[-1]


def test_all_faults_of_a_table_come_at_once(files):
    table = pd.DataFrame({"path": [*files[:-1], "gone.png"], "label": ["a", "b", *[""] * 10], "split": "train"})
    table.assign(split=["train"] * 11 + ["later"]).to_csv("labels.csv", index=False)
    with pytest.raises(UserError, match=r"row 4 .* 'label'.* 'later'.*gone.png"):
        read()


def test_a_table_that_is_hardly_filled_in_names_its_first_gap(files):
    pd.DataFrame({"path": files, "label": ["a", "b", *[""] * 10]}).to_csv("labels.csv", index=False)
    with pytest.raises(UserError, match=r"row 4 .* 9 more rows"):
        read()


def test_each_parquet_file_has_its_own_names_and_none_is_passed_over(caplog):
    pixels, labels = random_images(2, 2)[0], np.array([0, 1])
    for name, classes in {
        "train": ["cat", "dog"],
        "eval": ["dog", "cat"],
        "dev": ["cat", "fox"],
        "other": ["a", "b"],
    }.items():
        write_parquet(Path(f"data/{name}-00000-of-00001.parquet"), pixels, labels, classes)
    parts = find_images(request("data=parquet", "data.root=data").data)
    found = {part: [each.classes[label] for label in each.labels] for part, each in parts.items()}
    assert (
        found == {"train": ["cat", "dog"], "test": ["dog", "cat"], "validation": ["cat", "fox"]}
        and "other-" in caplog.text
    )
    write_parquet(Path("lists.parquet"), pixels, [[0], [0, 1]], label_column="labels")
    with pytest.raises(UserError, match="one class"):
        find_images(request("data=parquet", "data.root=lists.parquet").data)


def test_evaluate_matches_a_second_sets_classes_by_name():
    for site, names in {"one": ["cat", "dog", "fox"], "two": ["Dog", "fox"], "three": ["cat", "yak"]}.items():
        for name in names:
            Path(site, name).mkdir(parents=True)
            Image.new("RGB", (4, 4), {"cat": "red", "dog": "lime"}.get(name.lower(), "blue")).save(
                f"{site}/{name}/0.png"
            )
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    model[2].weight.data, model[2].bias.data = 10 * torch.eye(3), torch.zeros(3)
    assert evaluate(
        model, ImageFolder("one"), shifts={"two": ImageFolder("two")}, resamples=0
    ).table.accuracy.tolist() == [1, 1]
    with pytest.raises(ValueError, match="'yak'"):
        evaluate(model, ImageFolder("one"), shifts={"three": ImageFolder("three")}, resamples=0)


def test_a_run_that_dropped_leading_zeros_goes_on(calib):
    rows = write_table(Path("own"), 60, classes=["1", "2", "3"])
    calib(*TINY, "method=sgd", "trainer.max_epochs=1", "data=csv", "data.root=own/labels.csv", "out=run")
    (config := Path("run/config.yaml")).write_text(
        config.read_text().replace("format: 3", "format: 2").replace("group_column: null", "group_column: patient")
    )
    rows.assign(label="0" + rows.label).to_csv("own/labels.csv", index=False)
    calib("task=evaluate", "run=run")
    assert set(pd.read_csv("run/per_class.csv", dtype=str)["class"]) == {"1", "2", "3"}


def test_bad_settings_get_one_line(calib, refusal, capsys):
    assert "method.calibrators" in refusal("method.calibrators=[{_target_:x}]")
    calib(*TINY, "method=sgd", "trainer.max_epochs=1", "attack=fgsm", "attack.threats=[fresh_draws]", "out=run")
    assert "fresh_draws, which is left out" in capsys.readouterr().err
