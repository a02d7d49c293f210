"""Records under attack. Unlike a corruption, an attack makes other images for each predictor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, product

import numpy as np
import torch
from torch import Tensor, nn

from calib_lightning.attacks import AttackResult, AttackSettings, PlannedAttack, perturbation_size
from calib_lightning.base import Stopwatch, digest, distributed, log, progress
from calib_lightning.data import Images, to_unit
from calib_lightning.evaluation.attacker import Attacker, TransferSource
from calib_lightning.evaluation.folds import join_folds, split_by_fold
from calib_lightning.evaluation.inference import InferenceSettings, chunk_size, count_passes, predict_chunks
from calib_lightning.evaluation.plan import EvaluationPlan, NamedPredictor
from calib_lightning.evaluation.shifted import gather_and_save, warn_of_kept_records
from calib_lightning.predictors import CustomCalibrator, Prediction, Predictor, Temperature
from calib_lightning.runs import Condition, Record, Records, add_timing

_EXAMPLE_IMAGES = 6  # The images in an attack's contact sheet.
# What a predictor must have to be attacked under each of these threat models.
_THREAT_NEEDS = {"one_member": "several members", "fresh_draws": "a posterior that other members can be drawn from"}


@dataclass(frozen=True)
class WorstCase:
    """One predictor's answers to its worst version of each image, with the clean and the attacked pixels."""

    prediction: Prediction
    extras: dict[str, Tensor]
    clean: Tensor
    attacked: Tensor


@dataclass(frozen=True)
class _ThreatScenario:
    """One threat model against a family: one predictor and its calibrated variants."""

    threat: str
    images: Images  # Those that the family answers: all the test images, or one fold's.
    sources: list[TransferSource]  # What the attacks are made on.
    defenders: Callable[[], list[Predictor]]  # What answers, for each of the family.


def record_attacks(entries: Sequence[NamedPredictor], plan: EvaluationPlan, records: Records) -> None:
    """Record each predictor under every attack and threat model that it lacks, saving each record as it finishes.

    All of it is in float32: bfloat16 rounds a pixel by as much as a small budget moves it.
    """
    settings = plan.attack_settings
    attacker = Attacker(settings)
    stopwatch = Stopwatch()
    kept: set[str] = set()  # Attacks whose stored records are of more images, and so stay.
    # The threat models that have applied to no predictor so far, with what they need.
    unmet: dict[str, str] = {
        threat: _THREAT_NEEDS[threat] for threat in settings.threats if threat in _THREAT_NEEDS and plan.attacks
    }

    def record_scenario(
        planned: PlannedAttack, family: list[NamedPredictor], by_fold: Sequence[_ThreatScenario]
    ) -> None:
        images = plan.test.first(planned.images)
        threat = by_fold[0].threat
        condition = Condition(
            attack=planned.name, epsilon=planned.budget, threat=threat, steps=planned.attack.iterations
        )
        inputs = digest(images.fingerprint, attacker.recipe(planned), [source.digest for source in by_fold[0].sources])
        is_done = all(records.has(entry.info, condition, inputs, entry.predictor.scores) for entry in family)
        if distributed.broadcast(is_done):
            return
        if distributed.broadcast(all(records.has_more(entry.info, condition, len(images)) for entry in family)):
            kept.add(planned.name)
            return
        images = images.shard(_sharding_unit(planned, settings.batch_size))
        shards: list[list[Record]] = []  # By fold, then by predictor.
        for scenario in by_fold:
            defenders = distributed.rank_zero_first(scenario.defenders)
            if not len(part := images.among(scenario.images)):
                continue
            results = [
                attacker.craft(planned, source, part) for source in _sources_to_attack(planned, scenario.sources)
            ]
            outcomes: list[Record] = []
            for worst in worst_cases(planned, defenders, results, part, plan.inference.batch_size):
                if not shards and not outcomes and threat == "white_box":
                    records.save_example(condition, _contact_sheet(worst), family[0].info)
                outcomes.append(_make_record(condition, inputs, part, planned, worst))
            shards.append(outcomes)
        gather_and_save(records, [entry.info for entry in family], join_folds(shards, images))
        add_timing(records, "attacks", stopwatch.lap())

    # A family is one predictor and its calibrated variants, which share their members.
    families = [list(family) for _, family in groupby(entries, lambda entry: entry.predictor.members)]
    for planned, family in progress(list(product(plan.attacks, families)), "Attacking", unit="predictor"):
        parts = split_by_fold(family, plan.test)
        for by_fold in zip(*(_threat_scenarios(*part, settings, plan.transfer_source) for part in parts), strict=True):
            unmet.pop(by_fold[0].threat, None)
            record_scenario(planned, family, by_fold)
        if not planned.attack.minimises:  # Else the next budget needs these images too.
            attacker.keep_only(plan.transfer_source)
    warn_of_kept_records(kept)
    for threat, need in unmet.items():
        log.warning("attack.threats has %s, which is left out: no predictor here has %s", threat, need)


def worst_cases(
    planned: PlannedAttack,
    defenders: list[Predictor],
    results: list[AttackResult],
    images: Images,
    batch_size: int | None,
) -> Iterator[WorstCase]:
    """Yield the worst case of each of `defenders`, which share members, among the candidates in an attack's `results`.

    The clean image is within every budget, so it is one of the V versions of each image.
    """
    attack = planned.attack
    labels = torch.from_numpy(images.labels)
    rows = torch.arange(len(images))
    size = chunk_size(images)
    inference = InferenceSettings(batch_size)
    clean = to_unit(torch.cat([chunk.cpu() for chunk in images.batches(size)]))
    versions = [clean]
    for result in results:
        versions += attack.candidates_at(result, clean, planned.budget)
    answers = []  # By version, then by defender.
    with progress(None, "Scoring", total=len(versions) * len(clean) * count_passes(defenders), leave=False) as bar:
        for version in versions:
            chunks = (chunk.to(images.device) for chunk in version.split(size))
            answers.append(predict_chunks(defenders, chunks, inference, bar))
    distances = torch.stack([perturbation_size(version, clean, attack.norm) for version in versions])  # [V, N]
    # Other attacks were checked against the budget as they ran. A minimising one fails where it needed more.
    allowed = distances <= (planned.budget if attack.minimises else torch.inf)
    zero_gradient = torch.stack([result.zero_gradient for result in results]).all(0)

    for predictions in zip(*answers, strict=True):
        log_probs = torch.stack([prediction.log_probs for prediction in predictions])  # [V, N, K]
        wrong = log_probs.argmax(2) != labels
        gains = torch.stack([attack.gain(of_version.double(), labels) for of_version in log_probs])
        # The worst version is a wrong one if there is any. Among those, the attack's own aim decides.
        is_fooled = (wrong & allowed).any(0)  # [N]
        eligible = allowed & (wrong | ~is_fooled)
        worst = gains.masked_fill(~eligible, -torch.inf).argmax(0)

        scores = {}
        extras = {"distance": distances[worst, rows], "zero_gradient": zero_gradient}
        for name, when_clean in predictions[0].uncertainties.items():
            scores[name] = torch.stack([prediction.uncertainties[name] for prediction in predictions])[worst, rows]
            extras[f"clean_{name}"] = when_clean
        extras["clean_log_probs"] = log_probs[0]
        if attack.minimises:
            extras["smallest_distance"] = distances.where(wrong, torch.inf).amin(0)
        attacked = torch.stack([versions[version][row] for row, version in enumerate(worst.tolist())])
        yield WorstCase(Prediction(log_probs[worst, rows], scores), extras, clean, attacked)


def _sharding_unit(planned: PlannedAttack, batch_size: int) -> int:
    """Return the size of the blocks of images that ranks are given.

    Ranks take whole batches of an attack that couples their images, unless that would leave one of them idle.
    """
    has_a_batch_per_rank = planned.images >= batch_size * distributed.size()
    return batch_size if planned.attack.couples_images and has_a_batch_per_rank else 1


def _threat_scenarios(
    family: list[NamedPredictor], images: Images, settings: AttackSettings, transfer_source: TransferSource | None
) -> Iterator[_ThreatScenario]:
    """Yield a scenario for each chosen threat model that applies to this predictor and its calibrated variants."""
    first = family[0]
    predictors = [entry.predictor for entry in family]
    # A calibrator changes the gradient, and must not seem to add robustness. So each faces the attacks made on any.
    whole_family = [TransferSource(entry.info.digest, entry.predictor) for entry in family]
    threats = settings.threats
    if "white_box" in threats:
        yield _ThreatScenario("white_box", images, whole_family, lambda: predictors)
    if "transfer" in threats and transfer_source and transfer_source.digest != first.info.digest:
        threat = f"transfer_{transfer_source.digest[:8]}" if settings.transfer_from else "transfer"
        yield _ThreatScenario(threat, images, [transfer_source], lambda: predictors)
    if "one_member" in threats and first.predictor.members.count > 1:
        member = TransferSource(digest(first.info.digest, "member"), Predictor(first.predictor.members.first()))
        yield _ThreatScenario("one_member", images, [member], lambda: predictors)
    if "fresh_draws" in threats and (redraw := first.redraw):
        yield _ThreatScenario(
            "fresh_draws",
            images,
            whole_family,
            lambda: [predictor.scored_by({}, redraw().members) for predictor in predictors],
        )


def _sources_to_attack(planned: PlannedAttack, sources: list[TransferSource]) -> list[TransferSource]:
    """Return the sources that need an attack of their own.

    Those that differ in their temperature alone give the same labels, so for some attacks the first stands for all.
    It also stands for any whose calibrator has no gradient.
    """
    alike = [source for source in sources if isinstance(source.predictor.readout.calibrator, nn.Identity | Temperature)]
    spared = {source.digest for source in alike[1:]} if planned.attack.serves_any_temperature else set()
    spared |= {source.digest for source in sources[1:] if not _has_gradient(source.predictor)}
    return [source for source in sources if source.digest not in spared]


def _has_gradient(predictor: Predictor) -> bool:
    """Tell whether a gradient passes the predictor's calibrator. A user's own may go through NumPy."""
    calibrator = predictor.readout.calibrator
    return not isinstance(calibrator, CustomCalibrator) or calibrator.has_gradient


def _make_record(condition: Condition, inputs: str, images: Images, planned: PlannedAttack, worst: WorstCase) -> Record:
    """Return the record of one predictor's worst case on these images."""
    scores = {name: values.numpy() for name, values in worst.prediction.uncertainties.items()}
    extras = {name: values.numpy() for name, values in worst.extras.items()}
    log_probs = worst.prediction.log_probs.numpy()
    notes = {"norm": planned.attack.norm, "precision": "32-true"}
    return Record(condition, inputs, images.rows, images.labels, log_probs, scores, notes, extras)


def _contact_sheet(worst: WorstCase) -> np.ndarray:
    """Return uint8 [C, 3·H, N·W]: rows of clean images, attacked ones, and differences stretched to the full range."""
    clean = worst.clean[:_EXAMPLE_IMAGES]
    attacked = worst.attacked[:_EXAMPLE_IMAGES]
    change = attacked - clean
    stretched = 0.5 + 0.5 * change / change.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12)
    rows = [torch.cat(list(images), dim=2) for images in (clean, attacked, stretched)]
    return (255 * torch.cat(rows, dim=1)).round().byte().numpy()
