"""Other people's models, as they are written and saved."""

import argparse
import json
import sys
import threading
from collections import OrderedDict, namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from helpers import TRAINING, job_in, request, results, stored
from pinned.write import pixels
from pytorch_lightning import Trainer
from safetensors.torch import save_file, save_model
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from calib_lightning import Classifier, Predictor, audit, evaluate, load
from calib_lightning.base import call_target
from calib_lightning.callbacks import SWAG
from calib_lightning.metrics import nll
from calib_lightning.models import Network, inspect_model
from calib_lightning.models.weights import load_weights
from calib_lightning.posteriors import KroneckerGaussian, curvature

IMAGES = torch.rand(30, 1, 32, 32, generator=torch.Generator().manual_seed(0))
PINNED = Path(__file__).parents[1] / "pinned/format1"
Outputs = namedtuple("Outputs", "logits aux_logits")
FORMS = {
    "object": lambda logits, features: SimpleNamespace(loss=None, logits=logits),
    "dict": lambda logits, features: OrderedDict(features=features, logits=logits),
    "named tuple": lambda logits, features: Outputs(logits, -logits),
    "tuple": lambda logits, features: (logits, features),
    "features first": lambda logits, features: [features, logits],
    "maps": lambda logits, features: logits[:, :, None, None],
}


class Net(nn.Module):
    def __init__(self, num_classes=10, form=None, only_in_training=False):
        super().__init__()
        self.head = nn.Linear(16, num_classes)  # Registered first.
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(1024, 16), nn.BatchNorm1d(16), nn.Tanh())
        self.form, self.only_in_training = form, only_in_training

    def forward(self, x):
        logits = self.head(features := self.body(x))
        return FORMS[self.form](logits, features) if self.form and self.training >= self.only_in_training else logits


class Frozen(Net):
    def __init__(self, num_classes=10):
        super().__init__(num_classes)
        self.body.requires_grad_(False)[2].running_mean.fill_(0.5)
        self.head = nn.Sequential(nn.BatchNorm1d(16), self.head)

    def train(self, mode=True):
        super().train(mode).body.eval()
        return self


class ConvHead(nn.Sequential):
    def __init__(self, num_classes=10, width=4):
        gate = nn.Sequential(nn.Flatten(), nn.Linear(64 * width, 64 * width), nn.Unflatten(1, (width, 8, 8)))
        super().__init__(
            nn.Conv2d(1, width, 4, 4), gate, nn.Conv2d(width, num_classes, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        )


class TwoHeads(Net):
    def __init__(self, num_classes=10):
        super().__init__(num_classes)
        self.other, self.unused = nn.Linear(16, num_classes), nn.Linear(16, num_classes)

    def forward(self, x):
        return (self.head(features := self.body(x)) + self.other(features)) / 2


def custom(name, *arguments):
    return [
        *TRAINING,
        "model=custom",
        f"model._target_={__name__}.{name}",
        "method.calibrators=[]",
        "report.resamples=0",
        *arguments,
    ]


def data(classes=10):
    return TensorDataset(IMAGES, torch.arange(30) % classes)


@pytest.mark.parametrize("form", FORMS)
def test_any_usual_output_gives_its_logits(form):
    model = Net().eval()
    expected, model.form = nll(model(IMAGES).softmax(1), data().tensors[1]), form
    subjects = {"alone": model} | ({} if form == "features first" else {"twice": Predictor([model, model])})
    table = evaluate(subjects, data(), attacks="fgsm", budgets=[0.01], resamples=0).table
    assert table.query("attack == 'none'").nll.tolist() == pytest.approx([expected] * len(subjects))


def test_outputs_that_could_each_be_the_logits_are_refused():
    with pytest.raises(ValueError, match=r"widths \[16, 10\]"):
        evaluate(Net(form="features first"), data(5))


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_single_logit_is_that_of_class_one(shape):
    model, labels = Net(1).eval(), data(2).tensors[1]
    expected = nn.functional.binary_cross_entropy_with_logits(model(IMAGES)[:, 0], labels.float()).item()
    model.register_forward_hook(lambda _, __, logits: logits.view(shape))
    assert evaluate(model, data(2), resamples=0).table.nll.tolist() == pytest.approx([expected])


def test_auxiliary_outputs_change_nothing_in_training(calib):
    command = custom("Net", "method=sgd", "trainer.max_epochs=1")
    calib(*command, "out=plain")
    calib(*command, "+model.form=named tuple", "+model.only_in_training=true", "out=auxiliary")
    assert results(Path("plain")).equals(results(Path("auxiliary")))


@pytest.mark.parametrize(
    ("last", "classes"), [(nn.Sigmoid(), 10), (nn.Sigmoid(), 1), (nn.Softmax(1), 2), (nn.Softmax(1), 20_000)]
)
def test_squashed_outputs_are_refused(last, classes):
    with pytest.raises(ValueError, match="returns probabilities"):
        audit(nn.Sequential(Net(classes), last), data(2), "run")


def test_small_logits_are_not_taken_for_probabilities():
    model = nn.Sequential(nn.Flatten(), nn.Linear(1024, 2), nn.Sigmoid(), nn.Linear(2, 2))
    nn.init.constant_(model[3].weight, 0.1), model[3].bias.data.copy_(torch.tensor([0.1, 0.3]))
    assert not evaluate(model, data(2), resamples=0).warnings
    assert "ends in a tanh" in evaluate(model.append(nn.Tanh()), data(2), resamples=0).warnings[0]


class Dice(Net):
    """It is seldom random."""

    def forward(self, x):
        return super().forward(x) * (1 - 2 * (np.random.rand() < 0.2))


def test_a_random_model_is_not_attacked_and_gets_a_warning(refusal):
    assert "random in evaluation" in evaluate(Dice(), data(), resamples=0).warnings[0]
    with pytest.raises(ValueError, match="random in evaluation"):
        audit(Dice(), data(), "run")
    assert "attack=none" in refusal(*custom("Dice", "method=sgd", "attack=fgsm"))


def test_only_the_statistics_that_moved_in_training_are_refreshed(tmp_path):
    method, job = job_in(tmp_path, *custom("Frozen", "method=swa"))
    method.train(job)
    baseline, swa = (each.predictor.members[0].backbone for each in method.entries(job))
    assert (swa.body[2].running_mean == 0.5).all()
    assert not torch.allclose(swa.head[0].running_mean, baseline.head[0].running_mean)


def test_the_callback_leaves_frozen_statistics_too():
    module, callback, loader = Classifier(Net()), SWAG(start=0), DataLoader(data(), 10)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1)
    module.network.body.eval()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    Trainer(max_epochs=2, callbacks=callback, limit_val_batches=0, **options).fit(module, loader)
    assert not callback.predictor(module.eval(), loader, 1).members[0].network.body[2].running_mean.any()


def test_one_image_shows_the_head_of_a_model_that_squeezes_its_batch_away():
    model = nn.Sequential(nn.Conv2d(IMAGES.shape[1], 3, 1), nn.AdaptiveAvgPool2d(1)).eval()
    model.register_forward_hook(lambda _model, _inputs, logits: logits.squeeze())
    assert inspect_model(model, IMAGES[:1]).heads == ["0"]


@pytest.mark.parametrize(("model", "heads"), [(Net, ["head"]), (ConvHead, ["2"]), (TwoHeads, ["head", "other"])])
def test_the_head_is_what_makes_the_logits(model, heads, tmp_path):
    assert inspect_model(model().eval().requires_grad_(False), IMAGES[:2]).heads == heads
    torch.save(theirs := model(1000).state_dict(), tmp_path / "w.pt")
    load_weights(mine := model(), tmp_path / "w.pt", None, model)
    assert all(each.equal(theirs[name]) for name, each in mine.state_dict().items() if each.shape == theirs[name].shape)


def test_another_width_is_no_new_head(tmp_path):
    torch.save(ConvHead(10, 5).state_dict(), tmp_path / "w.pt")
    with pytest.raises(ValueError, match="does not fit"):
        load_weights(ConvHead(), tmp_path / "w.pt", None, ConvHead)


@pytest.mark.parametrize("method", ["laplace", "mc_dropout"])
def test_methods_act_on_the_real_head(calib, method):
    calib(
        *custom("ConvHead", f"method={method}", "method.members=2", "trainer.max_epochs=1", "out=run"),
        *["method.prior_precision=50"] * (method == "laplace"),
    )
    first, second = (each.backbone for each in load(f"run/bundles/{method}", trust_code=True).members)
    assert first[1][1].weight.equal(second[1][1].weight) and not first(IMAGES).equal(second(IMAGES))


def test_settings_of_the_runs_own_method_and_attack_can_be_changed(calib):
    options = [
        "method=laplace",
        "method.members=2",
        "method.prior_precision=50",
        "attack=pgd",
        "attack.limit=5",
        "attack.budgets=0.01",
    ]
    calib(*custom("Net", "trainer.max_epochs=1", *options, "attack.pgd.steps=1", "out=run"))
    before = stored(Path("run"), "laplace").log_probs
    calib("task=evaluate", "run=run", "method.prior_precision=10", "attack.pgd.steps=2")
    assert not np.allclose(stored(Path("run"), "laplace").log_probs, before) and 2 in set(results(Path("run")).steps)


def test_the_closed_form_for_many_classes_is_the_librarys_curvature(monkeypatch):
    torch.manual_seed(0)
    network, batches, found = Net(6).eval(), list(DataLoader(data(6), 8)), []
    for limit in (100, 5):
        monkeypatch.setattr(curvature, "_LAST_LAYER_EXACT_UP_TO", limit)
        posterior = KroneckerGaussian({}, **curvature.fit_curvature(network, ["head"], batches, 30, 6))
        dense = {
            name: [q * d @ q.T for d, q in zip(values, posterior.eigenvectors[name], strict=True)]
            for name, values in posterior.eigenvalues.items()
        }
        found.append([torch.kron(*dense["head.weight"]), *dense["head.bias"]])
        monkeypatch.setitem(sys.modules, "laplace", None)  # The closed form does without it.
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.again = self.body


@pytest.mark.parametrize(
    "save",
    [
        lambda model, path: save_model(model, path),
        lambda model, path: torch.save([model.state_dict(), 3], path),
        lambda model, path: torch.save(
            {k.replace("body.", "body._orig_mod."): v for k, v in model.state_dict().items()}, path
        ),
        lambda model, path: torch.save(
            {k.replace("head.", "head.module."): v for k, v in model.state_dict().items()}, path
        ),
        lambda model, path: torch.save(
            {"net": model.state_dict(), "args": argparse.Namespace(a=1)}, path, _use_new_zipfile_serialization=False
        ),
        lambda model, path: (
            path.mkdir(),
            [save_file({k: v.clone()}, path / f"{k}.safetensors") for k, v in model.state_dict().items()],
        ),
    ],
)
@pytest.mark.parametrize("name", ["w.bin", "w.safetensors"])
def test_whole_weights_load_however_they_were_saved(save, name):
    save(theirs := Tied(), Path(name))
    load_weights(mine := Tied(), Path(name), None)
    torch.testing.assert_close(mine.state_dict(), theirs.state_dict())


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_model_that_deepcopy_cannot_copy():
    model = Net().eval()
    model.lock, model.head = threading.Lock(), nn.utils.weight_norm(model.head)
    expected, predictor = model(IMAGES).log_softmax(1), Predictor(model)
    nn.init.zeros_(model.head.weight_g)
    torch.testing.assert_close(predictor(IMAGES), expected)


def test_a_function_with_its_modules_name():
    with torch.device("meta"):
        assert isinstance(call_target({"_target_": "torchvision.models.alexnet"}, "model"), nn.Module)


def test_timms_names_for_repositories(calib):
    def spec(name):
        return request("model=timm", f"model.name='{name}'").model.input_spec()

    assert spec("hf-hub:timm/resnet18.a1_in1k") == spec("resnet18.a1_in1k")
    Path("repo").mkdir()
    model = timm.create_model("test_resnet", num_classes=10)
    config = model.pretrained_cfg | {"input_size": [3, 40, 40], "interpolation": "bilinear"}
    Path("repo/config.json").write_text(
        json.dumps({"architecture": "test_resnet", "num_classes": 10, "pretrained_cfg": config})
    )
    save_model(model, "repo/model.safetensors")
    calib(
        "task=evaluate",
        "model=timm",
        "model.name='local-dir:repo'",
        "data.limit_test=10",
        "corruption=none",
        "attack=none",
        "out=run",
    )
    Path("repo/config.json").unlink()
    network = load("run/bundles/pretrained").members[0]
    assert (network.size, network.interpolation) == (40, "bilinear")
    torch.testing.assert_close(network.backbone.state_dict(), model.state_dict())


def test_a_network_compiles_once():
    graphs, network = [], Network(Net(), [0.5], [0.5]).eval()
    compiled = torch.compile(network, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert all(compiled(IMAGES).allclose(network(IMAGES)) for _ in range(3)) and len(graphs) == 1


@pytest.mark.parametrize(
    "bundle", ["finished/bundles/swagbm_4+temperature", "laplace/bundles/laplace", "mc_dropout/bundles/mc_dropout"]
)
def test_torch_exports_a_bundle(bundle):
    predictor = load(PINNED / "runs" / bundle)
    exported = torch.export.export(predictor, (pixels(),), dynamic_shapes=[{0: torch.export.Dim("images")}])
    torch.testing.assert_close(exported.module()(IMAGES), predictor(IMAGES))


class Versioned(nn.Sequential):
    """It insists on the version of its state, as torchvision's MNASNet does."""

    def __init__(self, num_classes):
        super().__init__(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(32 * 32, num_classes))

    def _load_from_state_dict(self, state, prefix, metadata, *others):
        if metadata.get("version") is None:
            raise ValueError("no version")
        super()._load_from_state_dict(state, prefix, metadata, *others)


def test_a_model_that_wants_the_version_of_its_state(calib):
    torch.save(dict(Versioned(10).state_dict()), "w.pt")
    model = ["model=custom", "model._target_=test_foreign_models.Versioned", "model.mean=[0]", "model.std=[1]"]
    calib(*TRAINING, *model, "model.weights=w.pt", "method=swa", "report.resamples=0", "out=run")
    assert load("run/bundles/swa", trust_code=True)(torch.rand(2, 1, 32, 32)).shape == (2, 10)
