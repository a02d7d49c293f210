"""The names and families of the -C benchmarks' corruptions (Hendrycks and Dietterich 2019)."""

SEVERITIES = (1, 2, 3, 4, 5)
CORRUPTION_FAMILIES = {
    "noise": ("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    "blur": ("defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "gaussian_blur"),
    "weather": ("snow", "frost", "fog", "brightness", "spatter"),
    "digital": ("contrast", "elastic_transform", "pixelate", "jpeg_compression", "saturate"),
}
# The last of each family is meant for tuning, so that the others stay unseen.
EXTRA_CORRUPTIONS = tuple(family[-1] for family in CORRUPTION_FAMILIES.values())
# The 15 that the benchmark tests on.
COMMON_CORRUPTIONS = tuple(name for family in CORRUPTION_FAMILIES.values() for name in family[:-1])
ALL_CORRUPTIONS = COMMON_CORRUPTIONS + EXTRA_CORRUPTIONS
