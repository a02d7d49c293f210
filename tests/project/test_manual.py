"""The manual's Python examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
import yaml
from helpers import TINY, job_in, request, results

from calib_lightning.cli.help import look_up_setting_comment, read_setting_comments
from calib_lightning.studies.command import flatten_settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "experiments/README.md"]


@pytest.mark.slow
def test_the_python_examples(no_figures):
    torch.manual_seed(0)
    names = {"__name__": "example"}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(code, names)
    assert (names["probabilities"].argmax(1) == (names["inputs"][:, 0] > 0)).float().mean() > 0.9
    assert len(names["results"]) > 6 and Path("my_audit/report.html").exists()
    assert names["label"] in "0123456789" and names["unsure"].shape == (1,)
    assert len(names["predictions"]) == 50 and names["check"].drift and names["run"].verdict["advice"]
    torch.testing.assert_close(names["again"](names["data"].tensors[0]), names["log_probs"])
    assert len(names["tested"].table) == 2 * 11 and Path("page/report.html").exists()
    assert names["measured"]["accuracy"] == names["tested"].table.accuracy[0]
    assert list(names["weights"]) == ["weight", "bias"]
    assert torch.equal(names["second_half"], names["foggy"][8:])


def test_every_name_that_a_page_imports_exists():
    imports = [
        line for page in PAGES for line in re.findall(r"^from calib_lightning.*", page.read_text(), re.MULTILINE)
    ]
    assert len(imports) > 5
    for line in imports:
        exec(line, {})


def test_the_page_on_extending(calib, tmp_path, monkeypatch):
    text = (ROOT / "docs/extending.md").read_text()
    (tmp_path / "my.py").write_text(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0])
    monkeypatch.syspath_prepend(tmp_path)
    calib(*re.findall(r"calib (method=custom .*)", text)[0].split(), *TINY, "trainer.max_epochs=1")
    assert results(tmp_path / "penalty").predictor[0] == "confidencepenalty"
    (shared,) = re.findall(r"calib -m (?!data=custom)(.*) seed=0,1", text)
    studies = [request(*shared.split(), *own.split()) for own in re.findall(r"^study( .*|)$", text, re.MULTILINE)]
    assert [each.name or each.baseline for each in studies] == ["sgd", "sam", "batchensemble", "swagbm_cosine"]
    for settings in re.findall(
        r"^\| `((?:optimizer|scheduler)=\S+ .*?|\+training.transform.*?)` \|", text, re.MULTILINE
    ):
        job_in(tmp_path, *TINY, *settings.split())[1].check_custom_parts()


def test_the_example_experiment(calib, tmp_path, capsys):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/command-line.md").read_text(), re.DOTALL)
    (tmp_path / "mine/experiment/wide.yaml").write_text(example)
    calib("--config-dir", "mine", "+experiment=wide", "--cfg", "job")
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["data"]["name"], config["model"]["widths"]) == ("cifar10", [64, 128, 256])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_setting_has_a_meaning():
    known = read_setting_comments({})
    for path in [ROOT / "conf/config.yaml", *ROOT.glob("conf/*/*.yaml")]:
        values, group = yaml.safe_load(path.read_bytes()), path.parent.name
        if group != "experiment" and "@package" not in path.read_text():
            own = {key: value for key, value in values.items() if key not in ("defaults", "hydra")}
            keys = flatten_settings(own if group == "conf" else {group: own})
            assert [key for key in keys if not look_up_setting_comment(key, known)] == []


def test_help_shows_the_values_and_meanings_of_the_chosen_options(calib, capsys):
    with pytest.raises(SystemExit, match="0"):
        calib("method=ensemble", "optimizer.lr=0.3", "name=$5", "--help")
    printed = capsys.readouterr().out
    assert re.search(r"method\.members=5 +Networks to train", printed) and "name=$5" in printed
    assert re.search(r"optimizer\.lr=0\.3 +The initial learning rate", printed)
    assert read_setting_comments({"method": "swagbm"})["method.members"].startswith("Draws from the posterior")
