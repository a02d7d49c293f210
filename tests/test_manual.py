"""The manual's Python examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
import yaml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "experiments/README.md"]


def test_the_python_examples(calib, no_figures):
    (command,) = re.findall(r"comes from `calib (.*)`", (ROOT / "docs/python.md").read_text())
    calib(*command.split())
    torch.manual_seed(0)
    names = {"__name__": "example"}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(code, names)
    assert (names["probabilities"].argmax(1) == (names["inputs"][:, 0] > 0)).float().mean() > 0.9
    assert len(names["results"]) > 6 and Path("my_audit/report.html").exists()
    assert names["label"] in "0123456789" and names["unsure"].shape == (1,)
    assert list(names["weights"]) == ["weight", "bias"]
    assert torch.equal(names["second_half"], names["foggy"][8:])


def test_the_example_experiment(calib, tmp_path, capsys):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/settings.md").read_text(), re.DOTALL)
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
