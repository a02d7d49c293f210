site_name: calib_lightning
site_dir: build/site
use_directory_urls: false  # So that the pages also work as files.
hooks: [docs/generate.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The theme would fetch them from another site.
  features: [navigation.sections, content.code.copy]
extra_css: [site.css]
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}

nav:
  - Home: index.md
  - Tutorials:
      - first-study.md
      - photographs.md
      - solar-cells.md
      - your-model.md
      - notebook.md
      - extending.md
  - Guides:
      - python.md
      - reports.md
      - comparisons.md
      - abstention.md
      - screening.md
      - shipping.md
      - monitoring.md
      - score.md
      - corruptions.md
      - attacks.md
      - gpus.md
      - sweeps.md
  - Reference:
      - command-line.md
      - settings.md
      - recipes.md
      - api.md
      - data.md
      - models.md
      - methods.md
      - swag.md
      - metrics.md
      - privacy.md
      - run-folder.md
      - glossary.md
      - bibliography.md
      - changelog.md
  - Evidence:
      - papers.md
      - results.md
      - shift-results.md
      - checks.md
      - published.md
      - performance.md
      - experiments.md
  - Contributing:
      - architecture.md
      - contributing.md
