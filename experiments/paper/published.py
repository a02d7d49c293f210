"""The numbers that the two papers print, and what is wrong with them."""

import math

Printed = tuple[float | None, float | None]  # An accuracy in per cent and an NLL, where the paper has them.
PrintedTable = dict[str, dict[str, Printed]]  # By row, then by predictor.


def is_impossible(accuracy: float, nll: float) -> bool:
    """Tell whether no predictions have this accuracy, in per cent, and this NLL, even allowing for rounding.

    A wrong answer gives the right class at most a half, so NLL ≥ (1 − accuracy) · ln 2.
    """
    return nll + 0.005 < (1 - (accuracy + 0.005) / 100) * math.log(2)


def _table(predictors: str, rows: dict[str, tuple[float | None, ...]]) -> PrintedTable:
    """Return a table from rows that have each predictor's accuracy and then its NLL."""
    return {
        name: dict(zip(predictors.split(), zip(row[::2], row[1::2], strict=True), strict=True))
        for name, row in rows.items()
    }


# "Trust Me, I'm Calibrated: Robustifying Deep Networks", the SWAGBM paper.

IMAGENET = _table(  # Table 1.
    "sgd swag swagbm",
    {
        "clean": (82.01, 3.69, 91.60, 2.43, 92.21, 2.01),
        "pixelate": (30.21, 3.69, 48.09, 2.41, 49.45, 1.98),
        "contrast": (4.67, 6.34, 17.49, 5.11, 20.05, 4.98),
        "elastic_transform": (18.26, 5.40, 46.67, 2.61, 50.40, 2.12),
        "jpeg_compression": (37.61, 3.15, 40.22, 2.11, 41.56, 1.76),
        "snow": (17.65, 4.97, 38.83, 3.15, 39.23, 2.41),
        "fog": (25.40, 4.14, 49.36, 2.43, 51.67, 1.97),
        "frost": (22.82, 4.55, 36.28, 3.42, 39.45, 2.67),
        "brightness": (56.71, 1.89, 66.79, 1.79, 70.22, 1.65),
    },
)
IMAGENET_DOUBT = (
    "The paper's clean row is doubtful: each NLL there is above that under brightness, where accuracy is over 20 "
    "points lower, and SGD's is the same as under pixelate."
)

VIT = _table(  # Table 2.
    "adam swag swagbm",
    {
        "clean": (97.02, 0.36, 98.73, 0.21, 98.90, 0.19),
        "brightness": (95.00, 0.24, 96.73, 0.11, 98.27, 0.06),
        "defocus_blur": (91.84, 0.26, 92.38, 0.25, 96.96, 0.11),
        "elastic_transform": (78.44, 0.76, 80.07, 0.71, 92.82, 0.27),
        "fog": (84.45, 0.51, 86.50, 0.46, 95.48, 0.16),
        "frost": (91.01, 0.30, 92.56, 0.33, 95.23, 0.17),
        "snow": (92.70, 0.23, 92.87, 0.23, 95.78, 0.15),
        "gaussian_blur": (90.34, 0.31, 91.52, 0.28, 96.37, 0.13),
        "glass_blur": (67.45, 1.08, 70.12, 1.03, 77.87, 0.81),
        "impulse_noise": (68.26, 1.07, 74.40, 0.80, 86.74, 0.49),
        "jpeg_compression": (85.81, 0.46, 85.88, 0.47, 91.77, 0.30),
        "saturate": (96.11, 0.12, 96.42, 0.12, 97.42, 0.09),
        "spatter": (93.65, 0.22, 95.02, 0.17, 96.66, 0.11),
        "zoom_blur": (91.88, 0.25, 92.87, 0.24, 96.15, 0.14),
    },
)
VIT_DOUBT = (
    "The paper's clean row is doubtful: SWAGBM's NLL there is above that under 9 of the 13 corruptions, all of which "
    "lower its accuracy."
)

PGD = _table(  # Table 3.
    "sgd swag swagbm",
    {
        "1/255": (23.21, None, 35.68, 0.33, 39.29, 0.91),
        "2/255": (15.50, None, 28.50, 0.40, 28.14, 0.25),
        "3/255": (10.89, None, 22.74, 0.45, 22.80, 0.32),
        "4/255": (7.08, None, 18.08, 0.53, 14.89, 0.39),
        "5/255": (6.37, None, 15.56, 0.59, 11.74, 0.46),
        "6/255": (5.12, None, 12.67, 0.65, 9.40, 0.53),
        "7/255": (3.54, None, 11.87, 0.71, 7.62, 0.59),
        "8/255": (3.24, None, 10.28, 0.76, 6.41, 0.66),
    },
)
PGD_DOUBT = (
    "The paper does not say whether its attack goes through all members, as ours does. A weaker one flatters them."
)

FGSM = _table(  # Table 4.
    "sgd swag swagbm",
    {
        "1/255": (13.78, None, 30.24, 0.36, 36.12, 0.24),
        "2/255": (13.24, None, 29.89, 0.36, 34.21, 0.25),
        "3/255": (13.11, None, 27.24, 0.37, 32.45, 0.25),
        "4/255": (12.29, None, 26.89, 0.38, 31.12, 0.26),
        "5/255": (11.56, None, 24.36, 0.35, 30.11, 0.26),
        "6/255": (11.21, None, 23.15, 0.36, 29.12, 0.23),
        "7/255": (10.43, None, 22.19, 0.39, 28.00, 0.27),
        "8/255": (10.17, None, 21.24, 0.34, 28.41, 0.28),
    },
)
FGSM_DOUBT = (
    "At 1/255, the paper's one step of FGSM harms every predictor more than its 50 steps of PGD in Table 3, so one of "
    "the two attacks is faulty. For SGD there, its text has 13.28% and its table 13.78%."
)

PRERESNET = _table(  # Section 4.2.
    "sgd swag swagbm",
    {"CIFAR-10": (90.27, None, 94.59, None, 95.4, None), "CIFAR-100": (67.79, None, 80.37, None, None, None)},
)

CW_DOUBT = "The paper has 71% for SGD and 78% for SWAG, and names no distance within which the attack must succeed."

# Pautsch et al. 2023.

ENSEMBLE_SECONDS = {  # Table 1, by members and GPUs. A node has four GPUs.
    (4, 4): 197,
    (4, 8): 147,
    (8, 4): 275,
    (8, 8): 194,
    (16, 4): 358,
    (16, 8): 295,
    (16, 16): 205,
}
# Section 3.2: selective minus plain accuracy, in per cent.
MNIST_GAIN = {"binary_evidential": 12.78}
IMAGENET_GAIN = {"ensemble": 2.73}
