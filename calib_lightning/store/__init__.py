"""The run folder and the formats in it. docs/formats.md describes them."""
