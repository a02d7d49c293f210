"""Records under attack. Unlike a corruption, an attack makes other images for each predictor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, product

import numpy as np
import torch
from torch import Tensor, nn

from calib_lightning.attacks import AttackResult, AttackSettings, Planned, distance
from calib_lightning.base import Stopwatch, digest, distributed, log, progress
from calib_lightning.data import Images, to_unit
from calib_lightning.evaluation.attacker import Attacker, TransferSource
from calib_lightning.evaluation.inference import InferenceSettings, chunk_size, count_passes, predict
from calib_lightning.evaluation.plan import NamedPredictor, Plan
from calib_lightning.evaluation.shifted import announce_kept, save_joined
from calib_lightning.predictors import Prediction, Predictor, Temperature
from calib_lightning.runs import Condition, Record, Records, add_timing

_EXAMPLES = 6
_NEEDS = {"one_member": "several members", "fresh_draws": "a posterior that other members can be drawn from"}


@dataclass(frozen=True)
class WorstCase:
    """One predictor on its worst version of each image."""

    prediction: Prediction
    extras: dict[str, Tensor]
    clean: Tensor
    attacked: Tensor


def worst_cases(
    plan: Planned, defenders: list[Predictor], found: list[AttackResult], images: Images, batch_size: int | None
) -> Iterator[WorstCase]:
    """The worst case of each of `defenders`, which share members. The clean image is in every budget, so it counts."""
    attack, labels, rows = plan.attack, torch.from_numpy(images.labels), torch.arange(len(images))
    size, inference = chunk_size(images), InferenceSettings(batch_size)
    clean = to_unit(torch.cat([chunk.cpu() for chunk in images.batches(size)]))
    versions = [clean, *(candidate for each in found for candidate in attack.candidates_at(each, clean, plan.budget))]
    with progress(None, "Scoring", total=len(versions) * len(clean) * count_passes(defenders), leave=False) as bar:
        on_device = ((chunk.to(images.device) for chunk in version.split(size)) for version in versions)
        answers = [predict(defenders, chunks, inference, bar) for chunks in on_device]
    distances = torch.stack([distance(version, clean, attack.norm) for version in versions])  # [V, N]
    # Other attacks were checked against the budget as they ran. A minimising one fails where it needed more.
    allowed = distances <= (plan.budget if attack.minimises else torch.inf)
    zero_gradient = torch.stack([each.zero_gradient for each in found]).all(0)

    for predictions in zip(*answers, strict=True):
        log_probs = torch.stack([each.log_probs for each in predictions])  # [V, N, K]
        wrong = log_probs.argmax(2) != labels
        gains = torch.stack([attack.gain(each.double(), labels) for each in log_probs])
        # The worst version is a wrong one if there is any. Among those, the attack's own aim decides.
        eligible = allowed & (wrong | ~(wrong & allowed).any(0))
        worst = gains.masked_fill(~eligible, -torch.inf).argmax(0)

        scores, extras = {}, {"distance": distances[worst, rows], "zero_gradient": zero_gradient}
        for name, when_clean in predictions[0].uncertainties.items():
            scores[name] = torch.stack([each.uncertainties[name] for each in predictions])[worst, rows]
            extras[f"clean_{name}"] = when_clean
        extras["clean_log_probs"] = log_probs[0]
        if attack.minimises:
            extras["smallest_distance"] = distances.where(wrong, torch.inf).amin(0)
        attacked = torch.stack([versions[version][row] for row, version in enumerate(worst.tolist())])
        yield WorstCase(Prediction(log_probs[worst, rows], scores), extras, clean, attacked)


@dataclass(frozen=True)
class _ThreatScenario:
    """One threat model against a family: one predictor and its calibrated variants."""

    threat: str
    sources: list[TransferSource]  # What the attacks are made on.
    defenders: Callable[[], list[Predictor]]  # What answers, for each of the family.


def record_attacks(entries: Sequence[NamedPredictor], plan: Plan, records: Records) -> None:
    """Each record is saved as it finishes.

    All of it is in float32: bfloat16 rounds a pixel by as much as a small budget moves it.
    """
    settings, other = plan.attack_settings, plan.transfer_source
    attacker, stopwatch = Attacker(settings), Stopwatch()
    kept: set[str] = set()
    unmet: dict[str, str] = {threat: _NEEDS[threat] for threat in settings.threats if threat in _NEEDS and plan.attacks}

    def run(planned: Planned, family: list[NamedPredictor], scenario: _ThreatScenario) -> None:
        images, steps = plan.test.first(planned.images), planned.attack.iterations
        condition = Condition(attack=planned.name, epsilon=planned.budget, threat=scenario.threat, steps=steps)
        inputs = digest(images.fingerprint, attacker.recipe(planned), [source.digest for source in scenario.sources])
        if distributed.broadcast(all(records.has(e.info, condition, inputs, e.predictor.scores) for e in family)):
            return
        if distributed.broadcast(all(records.has_more(each.info, condition, len(images)) for each in family)):
            kept.add(planned.name)
            return
        defenders = distributed.rank_zero_first(scenario.defenders)
        shards: list[Record] = []
        if len(images := images.shard(_sharding_unit(planned, settings.batch_size))):
            found = [attacker.craft(planned, source, images) for source in _to_attack(planned, scenario.sources)]
            for worst in worst_cases(planned, defenders, found, images, plan.inference.batch_size):
                if not shards and scenario.threat == "white_box":
                    records.save_example(condition, _contact_sheet(worst), family[0].info)
                shards.append(_record(condition, inputs, images, planned, worst))
        save_joined(records, [entry.info for entry in family], shards)
        add_timing(records, "attacks", stopwatch.lap())

    families = [list(family) for _, family in groupby(entries, lambda entry: entry.predictor.members)]
    for planned, family in progress(list(product(plan.attacks, families)), "Attacking", unit="predictor"):
        for scenario in _scenarios(family, settings, other):
            unmet.pop(scenario.threat, None)
            run(planned, family, scenario)
        if not planned.attack.minimises:  # Else the next budget needs these images too.
            attacker.keep_only(other)
    announce_kept(kept)
    for threat, need in unmet.items():
        log.warning("attack.threats has %s, which is left out: no predictor here has %s", threat, need)


def _sharding_unit(planned: Planned, batch_size: int) -> int:
    """Ranks take whole batches of an attack that couples their images, unless that would leave one of them idle."""
    has_a_batch_for_each = planned.images >= batch_size * distributed.size()
    return batch_size if planned.attack.couples_images and has_a_batch_for_each else 1


def _scenarios(
    family: list[NamedPredictor], settings: AttackSettings, other: TransferSource | None
) -> Iterator[_ThreatScenario]:
    first, own = family[0], [entry.predictor for entry in family]
    # A calibrator changes the gradient, and must not seem to add robustness. So each faces the attacks made on any.
    whole = [TransferSource(entry.info.digest, entry.predictor) for entry in family]
    threats = settings.threats
    if "white_box" in threats:
        yield _ThreatScenario("white_box", whole, lambda: own)
    if "transfer" in threats and other and other.digest != first.info.digest:
        yield _ThreatScenario(
            f"transfer_{other.digest[:8]}" if settings.transfer_from else "transfer", [other], lambda: own
        )
    if "one_member" in threats and first.predictor.members.count > 1:
        member = TransferSource(digest(first.info.digest, "member"), Predictor(first.predictor.members.first()))
        yield _ThreatScenario("one_member", [member], lambda: own)
    if "fresh_draws" in threats and (redraw := first.redraw):
        yield _ThreatScenario("fresh_draws", whole, lambda: [each.scored_by({}, redraw().members) for each in own])


def _to_attack(planned: Planned, sources: list[TransferSource]) -> list[TransferSource]:
    """Of those that differ in their temperature alone, and so give the same labels, the first may stand for all."""
    alike = [each for each in sources if isinstance(each.predictor.readout.calibrator, nn.Identity | Temperature)]
    spared = {each.digest for each in alike[1:]} if planned.attack.serves_any_temperature else set()
    return [each for each in sources if each.digest not in spared]


def _record(condition: Condition, inputs: str, images: Images, planned: Planned, worst: WorstCase) -> Record:
    scores = {name: values.numpy() for name, values in worst.prediction.uncertainties.items()}
    extras = {name: values.numpy() for name, values in worst.extras.items()}
    log_probs, notes = worst.prediction.log_probs.numpy(), {"norm": planned.attack.norm, "precision": "32-true"}
    return Record(condition, inputs, images.rows, images.labels, log_probs, scores, notes, extras)


def _contact_sheet(worst: WorstCase) -> np.ndarray:
    """uint8 [C, 3·H, N·W]: the clean images, the attacked ones, and the differences stretched to the full range."""
    clean, attacked = worst.clean[:_EXAMPLES], worst.attacked[:_EXAMPLES]
    change = attacked - clean
    stretched = 0.5 + 0.5 * change / change.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12)
    rows = [torch.cat(list(images), dim=2) for images in (clean, attacked, stretched)]
    return (255 * torch.cat(rows, dim=1)).round().byte().numpy()
