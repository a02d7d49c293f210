"""One module for each value of `task=`, and what they share. Wiring only: Hydra's config goes no further."""
