"""The phones that have a profile, and their names in each table of times."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Phone:
    profile: str
    description: str
    google: str | None = None  # its name in each table
    qualcomm: str | None = None
    app: str | None = None
    chip: str | None = None
    # As in LiteRT's NpuCompatibilityChecker, which has Snapdragons under their `chip`, and in the
    # property `ro.soc.model` of the others.
    soc: str | None = None
    platform: str = "android"
    threads: int = 1  # that a plan assumes
    threads_like: str | None = None  # the table of app times that gives its gain from threads
    like: str | None = None  # the profile that stands in for the devices that have no times
    older_gpu: str | None = None  # USC's phone with a GPU of the same maker
    gpu_keys: str = ""  # lines of TOML, for figures that are published and not fitted


S25 = "Samsung Galaxy S25"
APP_PHONES = {
    "iphone_15_pro": "an iPhone 15 Pro",
    "galaxy_a56": "a Galaxy A56",
    "galaxy_s23": "a Galaxy S23",
    "pixel_9_pro": "a Pixel 9 Pro",
}
# The nearest Adreno with times in both precisions.
_ADRENO_FLOAT32 = "float32_slowdown = 1.7  # times on a Galaxy S26, in john-rocky/edge-compat\n"


def _snapdragon_galaxy(model: str, qualcomm: str, chip: str) -> Phone:
    name, description = f"galaxy-{model.lower()}", f"A Snapdragon Galaxy {model}"
    return Phone(name, description, qualcomm=qualcomm, chip=chip, like="galaxy-s25")


# Each comes after the one that it is `like`.
PHONES = [
    Phone(
        "galaxy-s25",
        "A Samsung Galaxy S25",
        google="Galaxy S25 Ultra",
        qualcomm=S25,
        chip="SM8750",
        threads_like="galaxy_s23",
        older_gpu="pixel4",
        gpu_keys=_ADRENO_FLOAT32,
    ),
    Phone(
        "pixel-9",
        "A Google Pixel 9 Pro",
        google="Pixel 9 Pro",
        soc="Tensor G4",
        threads_like="pixel_9_pro",
        older_gpu="s10",
    ),
    _snapdragon_galaxy("S22", "Samsung Galaxy S22 5G", "SM8450"),
    _snapdragon_galaxy("S24", "Samsung Galaxy S24", "SM8650"),
    _snapdragon_galaxy("S26", "Samsung Galaxy S26", "SM8850"),
    Phone(
        "galaxy-a56",
        "A Samsung Galaxy A56",
        app="galaxy_a56",
        soc="s5e8855",
        threads=4,
        older_gpu="s10",
    ),
    Phone(
        "snapdragon-7-gen-4",
        "A mid-range phone with a Snapdragon 7 Gen 4",
        qualcomm="Snapdragon 7 Gen 4 QRD",
        chip="SM7750",
        threads=4,
        like="galaxy-a56",
    ),
    Phone(
        "iphone-15-pro",
        "An iPhone 15 Pro",
        app="iphone_15_pro",
        platform="ios",
        threads=4,
        older_gpu="iphonexs",
    ),
]
