"""Records under attack. Unlike a corruption, an attack makes other images for each predictor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, product

import numpy as np
import torch

from calib_lightning import _ranks
from calib_lightning._console import progress
from calib_lightning._hashing import digest
from calib_lightning._work import Stopwatch
from calib_lightning.attacks.plan import AttackSettings, Planned
from calib_lightning.data.images import Images
from calib_lightning.evaluation.attacker import Attacker, Source
from calib_lightning.evaluation.evaluate import Entry
from calib_lightning.evaluation.shares import save_joined
from calib_lightning.evaluation.verdicts import Verdict, judge
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.store.records import Condition, Record, Records
from calib_lightning.store.timings import add_timing

_EXAMPLES = 6


@dataclass(frozen=True)
class _Duel:
    """One threat model against a family: one predictor and its calibrated variants."""

    threat: str
    sources: list[Source]  # What the attacks are made on.
    defenders: Callable[[], list[Predictor]]  # What answers, for each of the family.


def evaluate_attacks(
    entries: Sequence[Entry],
    settings: AttackSettings,
    test: Images,
    records: Records,
    batch_size: int | None,
    other: Source | None,
) -> None:
    """Each record is saved as it finishes. `other` is what transfer attacks are made on.

    All of it is in float32: bfloat16 rounds a pixel by as much as a small budget moves it.
    """
    attacker, stopwatch = Attacker(settings), Stopwatch()

    def fight(plan: Planned, family: list[Entry], duel: _Duel) -> None:
        attack, images = plan.attack, test.first(plan.images)
        condition = Condition(attack=attack.kind, epsilon=plan.budget, threat=duel.threat, steps=attack.iterations)
        inputs = digest(images.fingerprint, attacker.recipe(plan), [source.digest for source in duel.sources])
        if _ranks.agreed(all(records.has(entry.info, condition, inputs) for entry in family)):
            return
        defenders = _ranks.in_turn(duel.defenders)
        shares: list[Record] = []
        # In whole batches, since C&W and AutoAttack let a batch's images affect each other.
        if len(images := images.share(settings.batch_size)):
            crafted = [attacker.craft(plan, source, images) for source in duel.sources]
            for verdict in judge(plan, defenders, crafted, images, batch_size):
                if not shares and duel.threat == "white_box":
                    records.save_example(condition, _contact_sheet(verdict), family[0].info)
                shares.append(_record(condition, inputs, images, plan, verdict))
        save_joined(records, [entry.info for entry in family], shares)
        add_timing(records, "attacks", stopwatch.lap())

    families = [list(family) for _, family in groupby(entries, lambda entry: entry.predictor.members)]
    for plan, family in progress(list(product(settings.chosen(len(test)), families)), "Attacking", unit="predictor"):
        for duel in _duels(family, settings, other):
            fight(plan, family, duel)
        if not plan.attack.minimises:  # Else the next budget needs these images too.
            attacker.keep_only(other)


def _duels(family: list[Entry], settings: AttackSettings, other: Source | None) -> Iterator[_Duel]:
    first, own = family[0], [entry.predictor for entry in family]
    # A temperature changes the gradient but no label. Each variant therefore faces the attacks made on all of them.
    whole = [Source(entry.info.digest, entry.predictor) for entry in family]
    threats = settings.threats
    if "white_box" in threats:
        yield _Duel("white_box", whole, lambda: own)
    if "transfer" in threats and other and other.digest != first.info.digest:
        yield _Duel(f"transfer_{other.digest[:8]}" if settings.transfer_from else "transfer", [other], lambda: own)
    if "one_member" in threats and len(first.predictor.members) > 1:
        member = Source(digest(first.info.digest, "member"), Predictor([first.predictor.members[0]]))
        yield _Duel("one_member", [member], lambda: own)
    if "fresh_draws" in threats and (redraw := first.redraw):
        yield _Duel("fresh_draws", whole, lambda: [Predictor(redraw().members, each.readout) for each in own])


def _record(condition: Condition, inputs: str, images: Images, plan: Planned, verdict: Verdict) -> Record:
    scores = {name: values.numpy() for name, values in verdict.prediction.uncertainties.items()}
    extras = {name: values.numpy() for name, values in verdict.extras.items()}
    log_probs, notes = verdict.prediction.log_probs.numpy(), {"norm": plan.attack.norm, "precision": "32-true"}
    return Record(condition, inputs, images.rows, images.labels, log_probs, scores, notes, extras)


def _contact_sheet(verdict: Verdict) -> np.ndarray:
    """uint8 [C, 3·H, N·W]: the clean images, the attacked ones, and the differences stretched to the full range."""
    clean, attacked = verdict.clean[:_EXAMPLES], verdict.attacked[:_EXAMPLES]
    change = attacked - clean
    stretched = 0.5 + 0.5 * change / change.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12)
    rows = [torch.cat(list(images), dim=2) for images in (clean, attacked, stretched)]
    return (255 * torch.cat(rows, dim=1)).round().byte().numpy()
