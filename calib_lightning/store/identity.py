"""records/identity.json: what a run's settings cannot say about the images and the models behind its results."""

from dataclasses import dataclass, field


@dataclass
class Identity:
    """What is missing here, as all of it is in a run of format 1, is taken on when it is first seen."""

    training_content: str | None = None  # Of the training images' files.
    initial_weights: list[float] | None = None  # A summary of those that were loaded, and not drawn.
    heads: list[str] | None = None  # The layers that training took for the model's head.
    code: dict[str, str] = field(default_factory=dict)  # A digest of the source of each of the user's own parts.
    # For each digest of weights, the behaviours that models with those weights have shown.
    behaviours: dict[str, list[list[float]]] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)  # The first content that was seen for a record's `inputs`.
    twins: dict[str, list[list[int]]] = field(default_factory=dict)  # What was decided about copies of images.
    first_test_set: str | None = None  # Its records are directly in records/.
    test_set: str | None = None  # The one that the report shows. If it is another, they are in test_sets/<digest>/.
    test_content: str | None = None  # Of that one's images alone.
