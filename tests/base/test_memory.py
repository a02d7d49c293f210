"""Work that does not fit a device is done in pieces, with the same results."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import SWAGBM, TINY, checkpoint, job_in, request, results
from on_a_device import SIGNATURE, narrow_vit  # noqa: F401
from second_device import DEVICE, second_device
from torch import nn

from calib_lightning.base import UserError, device_memory, distributed, fit_batch_size, in_fitting_batches
from calib_lightning.base import memory as resources
from calib_lightning.evaluation import InferenceSettings
from calib_lightning.evaluation.attacked import _sharding_unit
from calib_lightning.methods.footprint import MemoryFootprint
from calib_lightning.models import Network
from calib_lightning.models.convnets import small_cnn
from calib_lightning.monitoring.batchnorm import ClassMoments
from calib_lightning.predictors import ChunkedModel, OnDiskMember, Predictor, activation_bytes
from calib_lightning.runs import RunFolder

CPU = torch.device("cpu")
LACKS = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("MPS backend out of memory"),
]


def network(seed=0):
    torch.manual_seed(seed)
    return Network(small_cnn(4, 1, [6, 12]), [0.5], [0.25]).eval()


@pytest.mark.parametrize("error", LACKS)
def test_every_image_is_done_once_whatever_fits(error):
    for count, size, fits in np.random.default_rng(0).integers(1, 40, (100, 3)).tolist():

        def work(rows, count=count, fits=fits):
            if len(done := range(count)[rows]) > fits:
                raise error
            return done

        batches = list(in_fitting_batches(work, count, size))
        assert [row for batch in batches for row in batch] == list(range(count))
        assert len(batches[0]) > min(count, size, fits) // 2


def test_one_image_that_cannot_fit_is_one_line_and_other_errors_pass():
    def failing(error):
        def work(_):
            raise error

        return list(in_fitting_batches(work, 9, 4))

    with pytest.raises(UserError, match="on a single image"):
        failing(LACKS[0])
    with pytest.raises(RuntimeError, match="shapes differ"):
        failing(RuntimeError("shapes differ"))


def test_batches_follow_the_free_memory_and_the_models_input(monkeypatch):
    monkeypatch.setattr(device_memory, "free_memory", lambda _: 8e9)
    assert [fit_batch_size(100, size, CPU) for size in (1e6, 7.7e7, 1e10)] == [100, 50, 1]
    inference, enlarging = InferenceSettings(), Network(nn.Identity(), [0], [1], size=1024)
    assert inference.batch_for(network(), (1, 32, 32), CPU) == 128
    assert inference.batch_for(enlarging, (1, 32, 32), CPU) == inference.batch_for(network(), (1, 1024, 1024), CPU) == 4


def test_activations_are_counted_without_the_weights():
    layers = nn.Sequential(nn.Flatten(), nn.Linear(12, 1000), nn.Tanh(), nn.Linear(1000, 2)).requires_grad_(False)
    assert activation_bytes(layers, torch.rand(3, 2, 2)) == 4 * 1000  # The output of the tanh.


def test_a_model_in_pieces_gives_the_whole_batchs_gradient():
    predictor, pixels = Predictor([network(0), network(1)]).double(), torch.rand(7, 1, 16, 16).double().requires_grad_()
    whole, pieces = predictor(pixels), ChunkedModel(predictor, 3)(pixels)
    torch.testing.assert_close(pieces, whole)
    for column in (0, 1):  # Twice through one graph, as AutoAttack goes.
        ours, theirs = (torch.autograd.grad(out[:, column].sum(), pixels, retain_graph=True) for out in (pieces, whole))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("claims", [None, 2**40], ids=["sized to fit", "halved"])
def test_a_small_device_gives_the_same_records(calib, tmp_path, claims):
    calib(
        *SWAGBM,
        "task=train",
        "method.predictors=[sgd,swagbm]",
        "method.calibrators=[]",
        "model.widths=[16,8]",
        "out=roomy",
    )
    shutil.copytree(tmp_path / "roomy", tmp_path / "tight")
    tests = ["task=evaluate", "corruption=[zoom_blur,shot_noise]", "corruption.severities=3", "attack=[quick,cw]"]
    tests += ["attack.limit=40", "attack.quick_pgd.steps=2", "attack.cw.steps=10", "attack.cw.searches=1"]
    with second_device() as roomy:
        calib(*tests, "run=roomy")
    with second_device(capacity=8e6, claims=claims) as tight:
        calib(*tests, "run=tight")
    assert roomy.peak > 2 * tight.capacity and (tight.times_out_of_memory > 0) == (claims is not None)

    ours, theirs = (RunFolder(tmp_path / name).records for name in ("tight", "roomy"))
    for predictor in theirs.predictors():
        assert len(theirs.conditions(predictor)) == 8
        for condition in theirs.conditions(predictor):
            found, expected = (each.load(predictor, condition).log_probs for each in (ours, theirs))
            np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_pass_that_runs_out_of_memory_does_not_count_in_batchnorms_moments():
    predictor, pixels, groups = Predictor(network()), torch.rand(20, 1, 16, 16), torch.zeros(20, dtype=torch.long)
    pixels[10:] *= 0.1
    expected = ClassMoments.fit(predictor, pixels, groups, InferenceSettings(16)).moments

    def at_most_five(_, inputs):
        if len(inputs[0]) > 5:
            raise LACKS[0]

    predictor.members[0].backbone.head.register_forward_pre_hook(at_most_five)
    torch.testing.assert_close(ClassMoments.fit(predictor, pixels, groups, InferenceSettings(16)).moments, expected)


def test_a_member_on_disk_goes_to_the_device_once_for_all_batches(tmp_path):
    with second_device():
        template, weights = network().to(DEVICE), []
        member = OnDiskMember(template, {name: each.detach() for name, each in network(1).named_parameters()}, tmp_path)
        template.backbone.head.register_forward_pre_hook(lambda head, _: weights.append(head.weight))
        InferenceSettings(2).run(member, torch.rand(6, 1, 16, 16, device=DEVICE))
        assert len(weights) == 3 and len({each.data_ptr() for each in weights}) == 1
        assert all(each.is_cpu for each in member.tensors.values())


@pytest.mark.slow
def test_the_signature_recipe_keeps_its_deviations_off_a_device_only_if_it_must(calib, tmp_path, narrow_vit, capsys):  # noqa: F811
    study = [*SIGNATURE, "trainer.accelerator=cpu", "trainer.max_epochs=20", "method.start=0", "data.batch_size=4"]
    study += ["+trainer.limit_train_batches=2", "method.predictors=swagbm"]
    with second_device() as roomy:
        calib(*study, "out=roomy")
    assert "main memory" not in capsys.readouterr().err
    posterior = sum(
        tensor.nbytes
        for state in checkpoint(tmp_path / "roomy", "collection")["callbacks"].values()
        for tensor in state.get("moments", {}).values()
        if isinstance(tensor, torch.Tensor)
    )
    with second_device(capacity=0.9 * posterior) as tight:
        calib(*study, "out=tight")
    assert "of main memory for the deviations" in capsys.readouterr().err and roomy.peak > tight.capacity
    np.testing.assert_allclose(*(results(tmp_path / name)["nll"] for name in ("tight", "roomy")), atol=1e-4)


def test_a_posterior_that_fits_but_for_a_steps_activations_is_refused(refusal, tmp_path):
    study = [*SWAGBM, "data.batch_size=64", "method.batch_size=2", "method.offload=false"]
    with second_device(capacity=2e6):
        assert "the posterior cannot fit" in refusal(*study)


def test_every_rank_counts_in_the_disk_that_members_take(monkeypatch):
    footprint = MemoryFootprint(posterior=0, members=31e9, offloaded=0)
    monkeypatch.setattr("calib_lightning.methods.footprint.free_memory", lambda _: 24e9)
    assert footprint.paged_members(CPU) == 19e9
    monkeypatch.setattr(distributed, "_world", distributed._World(0, 4))
    assert footprint.paged_members(CPU) == 4 * 19e9


def test_the_announced_disk_grows_with_the_ranks(monkeypatch, tmp_path):
    method, job = job_in(tmp_path, *SWAGBM, "method.members=3000")
    monkeypatch.setattr("calib_lightning.methods.footprint.free_memory", lambda _: 1e7)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * method.footprint(job).members))
    method.check(job)
    monkeypatch.setattr(distributed, "_world", distributed._World(0, 4))
    with pytest.raises(UserError, match=r"of disk.*lower method\.members"):
        method.check(job)


def test_a_share_of_a_card_counts_as_all_of_it(monkeypatch):
    card = {"mem_get_info": (70, 80), "memory_reserved": 8, "memory_allocated": 5, "get_per_process_memory_fraction": 1}
    for name in card:
        monkeypatch.setattr(torch.cuda, name, lambda _, name=name: card[name])
    assert resources.free_memory(torch.device("cuda", 0)) == 73
    card["get_per_process_memory_fraction"] = 0.2
    assert resources.free_memory(torch.device("cuda", 0)) == 11


@pytest.mark.parametrize(
    ("attack", "images", "shares"),
    [("quick", 100, [25] * 4), ("pgd", 500, [125] * 4), ("cw", 100, [25] * 4), ("cw", 500, [200, 100, 100, 100])],
)
def test_every_rank_has_images_to_attack(monkeypatch, attack, images, shares):
    settings, found = request(*TINY, f"attack={attack}").attack, []
    for rank in range(4):
        monkeypatch.setattr(distributed, "_world", distributed._World(rank, 4))
        unit = _sharding_unit(settings.chosen(images)[0], settings.batch_size)
        found.append(len(range(images)[distributed.shard(images, unit)]))
    assert found == shares
