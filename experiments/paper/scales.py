"""The jobs behind both papers, in the words of `calib`, at each scale."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Setup:
    """A network and its data, with the jobs that train and test it. Their runs share a folder and are compared."""

    folder: str
    data: str  # As `data=` names it.
    jobs: dict[str, str]  # Each job's settings, by its name.
    note: str  # What was run, and how that differs from the paper. It stands with every table and figure.


@dataclass(frozen=True)
class Timing:
    """An ensemble whose training is timed, with each member a job of a sweep."""

    folder: str
    data: str
    member: str  # The settings of one member.
    sizes: tuple[int, ...]  # The numbers of members.
    note: str


@dataclass(frozen=True)
class Scale:
    """What is run for each of the papers' experiments. At a smaller scale, one setup may stand in for several."""

    name: str
    seeds: tuple[int, ...]
    vgg_cifar10: Setup
    vgg_cifar100: Setup
    preresnet_cifar10: Setup
    preresnet_cifar100: Setup
    preresnet_imagenet: Setup
    vit_cifar100: Setup
    mnist: Setup
    vit_imagenet: Setup
    timed_mnist: Timing
    timed_imagenet: Timing
    explain: str = ""  # The settings of the saliency maps.
    resamples: int = 1000

    @property
    def setups(self) -> list[Setup]:
        """Its setups, each once."""
        return list({part.folder: part for part in vars(self).values() if isinstance(part, Setup)}.values())

    @property
    def timings(self) -> list[Timing]:
        """Its timings, each once."""
        return list(dict.fromkeys([self.timed_mnist, self.timed_imagenet]))


def shrink(setup: Setup, note: str, every_job: str, data: str | None = None, **one_job: str) -> Setup:
    """Return the setup with further settings for every job, and for some jobs by name. The last setting wins."""
    data = data or setup.data
    jobs = {
        name: f"{words} data={data} report.figures=false report.resamples=0 {every_job} {one_job.get(name, '')}"
        for name, words in setup.jobs.items()
    }
    return replace(setup, data=data, jobs=jobs, note=f"Shrunk: {note}")


# The papers' recipes.

_THREE = "method.predictors=[sgd,swag,swagbm]"
_LAPLACE = "method=laplace method.predictors=laplace corruption=all attack=none"
_RATES = "with the rates of Maddox et al., since the paper's look swapped"

FULL = Scale(
    name="full",
    seeds=(0, 1, 2),
    vgg_cifar10=Setup(
        "vgg_cifar10",
        "cifar10",
        {
            "swagbm": "+experiment=vgg16bn_cifar10_swagbm corruption=all attack=none",
            "laplace": f"+experiment=vgg16bn_cifar10_sgd {_LAPLACE}",
            "attacks": "+experiment=vgg16bn_cifar10_attacks corruption=none",
        },
        f"VGG16-BN on CIFAR-10 for 300 epochs, {_RATES}.",
    ),
    vgg_cifar100=Setup(
        "vgg_cifar100",
        "cifar100",
        {
            "swagbm": "+experiment=vgg16bn_cifar100_swagbm corruption=all attack=none",
            "laplace": f"+experiment=vgg16bn_cifar100_sgd {_LAPLACE}",
        },
        f"VGG16-BN on CIFAR-100 for 300 epochs, {_RATES}.",
    ),
    preresnet_cifar10=Setup(
        "preresnet_cifar10",
        "cifar10",
        {"swagbm": f"+experiment=preresnet164_cifar10_swagbm {_THREE} corruption=none attack=none"},
        f"PreResNet-164 on CIFAR-10 for 300 epochs, {_RATES}.",
    ),
    preresnet_cifar100=Setup(
        "preresnet_cifar100",
        "cifar100",
        {"swagbm": f"+experiment=preresnet164_cifar100_swagbm {_THREE} corruption=all attack=none"},
        f"PreResNet-164 on CIFAR-100 for 300 epochs, {_RATES}.",
    ),
    preresnet_imagenet=Setup(
        "preresnet_imagenet",
        "imagenet",
        {"swagbm": f"+experiment=preresnet164_imagenet_swagbm {_THREE} corruption=common attack=none"},
        "PreResNet-164 on ImageNet at 64 pixels for 90 epochs. The paper gives no recipe.",
    ),
    vit_cifar100=Setup(
        "vit_cifar100",
        "cifar100",
        {"swagbm": "+experiment=vit_cifar100_swagbm method.predictors=[adam,swag,swagbm] corruption=all attack=none"},
        "ViT-B/16 on CIFAR-100 for 100 epochs, by AdamW at 0.0001. The paper's rate of 0.01 ruins pretrained weights.",
    ),
    mnist=Setup(
        "mnist",
        "mnist",
        {
            "ensemble": "+experiment=mnist_ensemble method.predictors=ensemble",
            "evidential": "+experiment=mnist_evidential",
            "binary_evidential": "+experiment=mnist_binary_evidential",
        },
        "The paper's CNN on MNIST for two epochs. The ensemble's ten members differ in their seeds, and come from no "
        "search. The paper gives no recipe and no budget.",
    ),
    vit_imagenet=Setup(
        "vit_imagenet",
        "imagenet",
        {"ensemble": "+experiment=vit_imagenet_ensemble method.predictors=ensemble"},
        "Ten of the pretrained ViT-B/16, each after one more epoch of ImageNet. The paper gives no recipe.",
    ),
    timed_mnist=Timing(
        "timed_mnist",
        "mnist",
        "data=mnist model=mnist_cnn method=adam trainer.max_epochs=2",
        (4, 8, 16),
        "The paper's CNN on MNIST for two epochs. The paper gives no recipe.",
    ),
    timed_imagenet=Timing(
        "timed_imagenet",
        "imagenet",
        "data=imagenet model=vit method=adam optimizer.lr=3e-5 data.batch_size=64 trainer.max_epochs=1",
        (8,),
        "Eight of ViT-B/16, each for one epoch of ImageNet.",
    ),
)

# For two cores. The CNNs get few images and many epochs, so that they overfit as the paper's do, at the same rates.

_FEW_IMAGES = "data.limit_train=5000 data.validation=0.1 data.batch_size=64 data.limit_test=2000 method.members=10"
_CNN = f"model=cnn model.widths=[16,32,64] {_FEW_IMAGES} trainer.max_epochs=40 corruption.limit=200"
_CNN_NOTE = "a CNN of under 80,000 weights in place of VGG16, for 40 epochs of 4,500 {} images, with 10 members."
_SHORT_ATTACKS = (
    "attack.threats=[white_box] attack.limit=100 attack.pgd.steps=10 attack.cw.steps=30 attack.cw.searches=2"
)
_PRERESNET = f"model.depth=8 {_FEW_IMAGES} trainer.max_epochs=20"
_PRERESNET_NOTE = "PreResNet-8 in place of 164, for 20 epochs of 4,500 {} images, with 10 members."
_VIT = (
    "model=timm model.name=vit_tiny_patch16_224.augreg_in21k_ft_in1k speed.fused_attention=false optimizer.lr=2e-4 "
    "data.batch_size=32 data.holdout=0"
)

_small_preresnet = shrink(
    FULL.preresnet_cifar100,
    _PRERESNET_NOTE.format("CIFAR-100"),
    f"{_PRERESNET} corruption.severities=[1,3,5] corruption.limit=100",
)
_small_timing = Timing(
    "timed_mnist",
    "mnist",
    "data=mnist model=mnist_cnn method=adam trainer.max_epochs=1 data.limit_train=5000",
    (2, 4),
    "Shrunk: ensembles of 2 and 4 of the paper's CNN, for one epoch of 4,250 MNIST images.",
)

SMALL = Scale(
    name="small",
    seeds=(0,),
    vgg_cifar10=shrink(FULL.vgg_cifar10, _CNN_NOTE.format("CIFAR-10"), _CNN, attacks=_SHORT_ATTACKS),
    vgg_cifar100=shrink(FULL.vgg_cifar100, _CNN_NOTE.format("CIFAR-100"), _CNN),
    preresnet_cifar10=shrink(FULL.preresnet_cifar10, _PRERESNET_NOTE.format("CIFAR-10"), _PRERESNET),
    preresnet_cifar100=_small_preresnet,
    preresnet_imagenet=replace(_small_preresnet, note=f"{_small_preresnet.note} CIFAR-100 stands in for ImageNet."),
    vit_cifar100=shrink(
        FULL.vit_cifar100,
        "the pretrained ViT-Ti/16 at 64 pixels in place of ViT-B/16 at 224, for 8 epochs of 2,850 CIFAR-100 images, "
        "by AdamW at 0.0002, with 4 members.",
        f"{_VIT} model.image_size=64 data.limit_train=3000 data.validation=0.05 trainer.max_epochs=8 "
        "data.limit_test=1000 method.members=4 corruption.severities=[1,3,5] corruption.limit=100",
    ),
    mnist=shrink(
        FULL.mnist,
        "the paper's CNN for two epochs of 4,250 MNIST images, with ten members that differ in their seeds.",
        "data.limit_train=5000 data.limit_test=2000 attack=pgd attack.limit=200 attack.pgd.steps=20",
    ),
    vit_imagenet=shrink(
        FULL.vit_imagenet,
        "three of the pretrained ViT-Ti/16 at 96 pixels, each after one epoch of 1,440 CIFAR-10 images, in place of "
        "ViT-B/16 on ImageNet.",
        f"{_VIT} model.image_size=96 data.limit_train=1600 data.validation=0.1 data.limit_test=300 "
        "method.members=3 attack=pgd attack.budgets=[1/255] attack.limit=60 attack.pgd.steps=5",
        data="cifar10",
    ),
    timed_mnist=_small_timing,
    timed_imagenet=replace(_small_timing, note=f"{_small_timing.note} They stand in for ViTs on ImageNet."),
    explain="explain.images=3",
)

# For the tests. It downloads nothing, and its numbers mean nothing.

_TINY_NOTE = "a toy network, for a few steps on scikit-learn's digits. The numbers mean nothing."
_DIGITS = "data.limit_train=200 data.limit_test=30 data.batch_size=8 data.holdout=0 dry_run=false"
_TOY = f"{_DIGITS} model=cnn model.widths=[4,8] trainer.max_epochs=3 method.members=2 corruption.severities=[1,5]"
_FEW = "corruption=[brightness,fog,pixelate]"
_TWO_STEPS = "attack.pgd.steps=2 attack.cw.steps=2 attack.cw.searches=1 attack.budgets=[1/255,8/255]"

_tiny_cnn = shrink(
    FULL.vgg_cifar10,
    _TINY_NOTE,
    _TOY,
    data="digits",
    swagbm=_FEW,
    laplace=_FEW,
    attacks=f"attack.threats=[white_box] {_TWO_STEPS}",
)
_tiny_mnist = shrink(
    FULL.mnist,
    _TINY_NOTE,
    f"{_DIGITS} trainer.max_epochs=1 attack=pgd attack.pgd.steps=2",
    data="digits",
    ensemble="method.members=2",
)
_tiny_timing = Timing(
    "timed_digits",
    "digits",
    f"model=mnist_cnn method=adam trainer.max_epochs=1 {_DIGITS}",
    (2,),
    f"Shrunk: {_TINY_NOTE}",
)

TINY = Scale(
    name="tiny",
    seeds=(0,),
    vgg_cifar10=_tiny_cnn,
    vgg_cifar100=_tiny_cnn,
    preresnet_cifar10=_tiny_cnn,
    preresnet_cifar100=_tiny_cnn,
    preresnet_imagenet=_tiny_cnn,
    vit_cifar100=shrink(FULL.vit_cifar100, _TINY_NOTE, f"{_TOY} {_FEW}", data="digits"),
    mnist=_tiny_mnist,
    vit_imagenet=_tiny_mnist,
    timed_mnist=_tiny_timing,
    timed_imagenet=_tiny_timing,
    explain="explain.images=1 explain.steps=1",
    resamples=50,
)

SCALES = {scale.name: scale for scale in (FULL, SMALL, TINY)}
