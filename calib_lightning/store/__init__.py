"""The run folder and the formats in it. docs/run-folder.md describes them."""
