"""The recipes under conf/experiment/."""

import pytest
import torch
from helpers import CONF, checkpoint, job_in, random_images, request, write_parquet

RECIPES = sorted(path.stem for path in (CONF / "experiment").glob("*.yaml"))
NEEDS = {"finetune": ["model.name=resnet18"]}
# The rate, the weight decay, the collection rate and the epochs before collection, as SWAG's authors give them.
PUBLISHED = {
    "vgg16_cifar10": (0.05, 5e-4, 0.01, 160),
    "vgg16bn_cifar10": (0.05, 5e-4, 0.01, 160),
    "vgg16bn_cifar100": (0.05, 5e-4, 0.01, 160),
    "preresnet164_cifar10": (0.1, 3e-4, 0.01, 160),
    "preresnet164_cifar100": (0.1, 3e-4, 0.05, 160),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_what_its_name_says(name):
    found = request(f"+experiment={name}", "data.root=somewhere", *NEEDS.get(name, []))
    if name.rpartition("_")[2] in ("sgd", "adam", "swag", "swagbm"):
        assert f"{found.model.label}_{found.data.name}_{found.method.name}" == name
    assert (found.optimizer.name == "adam") == name.startswith(("vit", "finetune", "mnist"))


@pytest.mark.parametrize("method", ["swag", "swagbm"])
@pytest.mark.parametrize("family", PUBLISHED)
def test_the_published_settings(family, method):
    found = request(f"+experiment={family}_{method}")
    start = int(found.method.start * found.trainer.max_epochs)
    assert (found.optimizer.lr, found.optimizer.weight_decay, found.method.collection_lr, start) == PUBLISHED[family]
    assert found.method.batch_size == [10 if method == "swagbm" else 1]


def test_the_mnist_recipes_differ_in_the_method_alone():
    found = [request(f"+experiment=mnist_{name}") for name in ("ensemble", "evidential", "binary_evidential")]
    assert [each.method.name for each in found] == ["ensemble", "evidential", "binary_evidential"]
    assert found[0].stored() | {"method": 0} == found[1].stored() | {"method": 0} == found[2].stored() | {"method": 0}


def test_the_attacks_reuse_the_training():
    plain, attacked = (request(f"+experiment=vgg16bn_cifar10_{name}") for name in ("swagbm", "attacks"))
    assert attacked.training_settings() == plain.training_settings()
    assert {plan.attack.kind for plan in attacked.attack.chosen(10)} == {"fgsm", "pgd", "cw"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        *("vgg16bn_cifar10_sgd", "preresnet164_cifar10_sgd", "cnn_cifar10_sgd data.validation=0.1"),
        *("vit_cifar100_adam model.pretrained=false model.image_size=16", "mnist_ensemble method.predictors=adam"),
    ],
    ids=lambda recipe: recipe.partition("_")[0],
)
def test_each_architecture_takes_steps(tmp_path, recipe):
    write_parquet(tmp_path / "images/train-0.parquet", *random_images(12, 2))
    small = "data=parquet", f"data.root={tmp_path}/images", "data.batch_size=4", "trainer.max_epochs=1"
    method, job = job_in(tmp_path / "run", *f"+experiment={recipe}".split(), *small, "trainer.precision=32-true")
    method.train(job)
    trained = checkpoint(tmp_path / "run", "baseline")
    assert trained["global_step"] == 2
    for name, initial in job.network.named_parameters():
        assert initial.ndim == 1 or not torch.equal(trained["state_dict"][f"network.{name}"], initial), name
