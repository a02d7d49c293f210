"""The methods under a real shift: a linear probe that is trained on three domains of PACS, and tested on the fourth."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from evidence import Folders, Row, Study, Where, better, over_images_and_seeds

from calib_lightning.metrics import HEADLINE_METRICS

DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
METHODS = ("swa", "swag", "swagbm", "laplace", "ensemble")
PAIRS = [("sgd+temperature", "sgd"), *product(METHODS, ("sgd", "sgd+temperature")), ("swagbm", "swag")]


def held_out(domain: str) -> Where:
    return Where(domain, lambda condition: condition.is_test_set)


def over_domains(studies: dict[str, Study], ours: str, theirs: str, metric: str) -> Row:
    """The mean effect on these four domains. Its interval covers images and seeds, but not other domains."""

    def mean(name: str) -> np.ndarray:
        by_seed = (study.scores(name, held_out(domain)).values() for domain, study in studies.items())
        return np.mean([[scores[metric] for scores in each] for each in by_seed], axis=0)

    found = over_images_and_seeds(list(mean(ours) - mean(theirs)), better(metric))
    return {
        "claim": "shift",
        "predictor": ours,
        "against": theirs,
        "condition": "all domains",
        "metric": metric,
    } | found


def comparisons(studies: dict[str, Study]) -> Iterator[Row]:
    yield from (over_domains(studies, *pair, metric) for pair, metric in product(PAIRS, HEADLINE_METRICS))
    for domain, study in studies.items():
        yield from study.claim("shift", PAIRS, [held_out(domain)], *HEADLINE_METRICS)


def main() -> None:
    folders = Folders.from_command_line(__doc__)
    studies = {domain: Study([folders.runs / "pacs" / domain], lambda arm: arm.predictor) for domain in DOMAINS}
    folders.write("pacs_scores", (row for domain, study in studies.items() for row in study.levels([held_out(domain)])))
    folders.write("pacs_fits", ({"domain": domain} | row for domain, study in studies.items() for row in study.fits()))
    folders.write("pacs_effects", comparisons(studies))


if __name__ == "__main__":
    main()
