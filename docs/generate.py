"""MkDocs hooks. They make the pages that come from outside docs/, such as the settings and the recipes."""

import json
import posixpath
import re
from pathlib import Path
from typing import Any

import yaml
from mkdocs.structure.files import File, Files

from calib_lightning.cli.help import look_up_setting_comment, read_setting_comments
from calib_lightning.studies.command import flatten_settings

ROOT = Path(__file__).parents[1]
PAGE_OF = {  # The files outside docs/ that are pages too.
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "experiments/README.md": "experiments.md",
    "examples/dataset_to_onnx.ipynb": "notebook.md",
    "conf/config.yaml": "settings.md",
    "conf/experiment": "recipes.md",
}


def on_files(files: Files, config: Any) -> Files:
    made = {"notebook.md": _notebook_page, "settings.md": _settings_page, "recipes.md": _recipes_page}
    for source, page in PAGE_OF.items():
        content = made[page]() if page in made else (ROOT / source).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=content))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Turn links within the repository into links within the site. One to a file that is no page becomes its text."""
    source = next((path for path, name in PAGE_OF.items() if name == page.file.src_uri), "docs/page")

    def relinked(link: re.Match[str]) -> str:
        text, anchor = link["text"], link["anchor"] or ""
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link["path"]))
        if target in PAGE_OF or target.startswith("docs/"):
            return f"[{text}]({PAGE_OF.get(target, target.removeprefix('docs/'))}{anchor})"
        return text

    return re.sub(r"\[(?P<text>[^][]*)\]\((?!http)(?P<path>[\w./-]+)(?P<anchor>#[^)]*)?\)", relinked, markdown)


def _notebook_page() -> str:
    cells = json.loads((ROOT / "examples/dataset_to_onnx.ipynb").read_bytes())["cells"]
    forms = {"markdown": "{}", "code": "```python\n{}\n```"}
    page = "\n\n".join(forms[cell["cell_type"]].format("".join(cell["source"])) for cell in cells)
    return f"{page}\n\nThis page is `examples/dataset_to_onnx.ipynb`.\n"


def _settings_page() -> str:
    lines = [
        "# Settings",
        "",
        "Type a setting as `key=value`, and choose one of a group's options as `group=option`. Each option lists what "
        "it sets, on top of the option that it starts from. `calib --help` shows the values of any one command.",
        "",
        "## For every command",
        "",
        *_table(_settings_in(ROOT / "conf/config.yaml"), read_setting_comments({})),
    ]
    for group in sorted(folder for folder in ROOT.glob("conf/*/") if folder.name not in ("experiment", "hydra")):
        if options := sorted(group.glob("*.yaml")):
            lines += [f"## {group.name}", ""]
        for path in options:
            lines += [f"### `{group.name}={path.stem}`", "", _opening_comment(path), ""]
            parents = yaml.safe_load(path.read_bytes()).get("defaults", [])
            if starts := [f"`{parent}`" for parent in parents if isinstance(parent, str) and parent != "_self_"]:
                lines += [f"It starts from {' and '.join(starts)}.", ""]
            is_global = "@package _global_" in path.read_text(encoding="utf-8")
            values = _settings_in(path) if is_global else {group.name: _settings_in(path)}
            lines += _table(values, read_setting_comments({group.name: path.stem}))
    return "\n".join(lines)


def _recipes_page() -> str:
    lines = ["# Recipes", "", "Each is a named set of settings. Whatever you type beside it comes on top.", ""]
    for path in sorted(ROOT.glob("conf/experiment/*.yaml")):
        settings = re.sub(r"\A(#.*\n)+", "", path.read_text(encoding="utf-8")).strip()
        lines += [f"## `+experiment={path.stem}`", "", _opening_comment(path), "", "```yaml", settings, "```", ""]
    return "\n".join(lines)


def _settings_in(path: Path) -> dict[str, Any]:
    values = yaml.safe_load(path.read_bytes())
    return {key: value for key, value in values.items() if key not in ("defaults", "hydra")}


def _opening_comment(path: Path) -> str:
    opening = re.findall(r"\A(?:#.*\n)*", path.read_text(encoding="utf-8"))[0].splitlines()
    return _as_text(" ".join(line.lstrip("# ") for line in opening if "@package" not in line))


def _table(values: dict[str, Any], comments: dict[str, str]) -> list[str]:
    rows = []
    for key, value in flatten_settings(values).items():
        default = value if isinstance(value, str) else json.dumps(value, separators=(",", ":")).replace('"', "")
        shown = "required" if value == "???" else f"`{default}`"
        rows.append(f"| `{key}` | {shown} | {_as_text(look_up_setting_comment(key, comments))} |")
    return ["| Setting | Default | Meaning |", "|---|---|---|", *rows, ""] if rows else []


def _as_text(comment: str) -> str:
    return re.sub(r"([_*|\[\]])", r"\\\1", comment).replace("<", "&lt;")
