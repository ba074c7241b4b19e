"""Derives five multi-site data sets from public copies of their sources.

python experiments/derive_sites.py SOURCES OUT

A repository that is not in SOURCES is cloned there, about 0.6 GB in all. A file that is already in
OUT stays. Heart disease is under CC BY 4.0 and the spoken digits under CC BY-SA 4.0. The other
copies state no licence for their data, so do not redistribute those.
"""

import argparse
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import loadmat, wavfile
from scipy.signal import stft

from datjax.support.files import replacing

Arrays = dict[str, np.ndarray]

GAS_BATCHES = 1, 2, 3, 4, 5, 6, 8, 9  # our results are without the two largest, 7 and 10


def gas(source: Path) -> pd.DataFrame:
    """UCI Gas Sensor Array Drift (Vergara et al., 2012; Rodriguez-Lujan et al., 2014)."""
    names = ["gas", "concentration", *(f"f{number}" for number in range(1, 129))]
    return pd.concat(
        pd.read_csv(source / f"data/batch{batch}.dat", names=names).copy().assign(batch=batch)
        for batch in GAS_BATCHES
    )


def spoken_digits(source: Path) -> Arrays:
    """Free Spoken Digit Dataset (Jackson and contributors). Files are DIGIT_SPEAKER_TAKE.wav."""
    files = sorted(source.glob("recordings/*.wav"), key=lambda f: (f.name.split("_")[1], f.name))
    digits, speakers, _ = zip(*(file.stem.split("_") for file in files), strict=True)
    x = np.array([log_mel(*wavfile.read(file)) for file in files], np.float16)
    return {"x": x, "y": np.array(digits), "domains": np.array(speakers)}


def log_mel(rate: int, samples: np.ndarray, times: int = 16, bands: int = 24) -> np.ndarray:
    """[time, band], of the sound brought to one peak and one length."""
    wave = samples.astype(float)
    hertz, _, spectrum = stft(wave / np.abs(wave).max(), rate, nperseg=256, noverlap=256 - 80)
    edges = 700 * np.expm1(np.linspace(0, np.log1p(rate / 2 / 700), bands + 2))  # evenly, in mels
    triangles = np.array([np.interp(hertz, edges[b : b + 3], [0, 1, 0]) for b in range(bands)])
    levels = np.log(triangles @ np.abs(spectrum) ** 2 + 1e-7)
    frames = np.arange(levels.shape[1])
    return np.transpose([np.interp(np.linspace(0, frames[-1], times), frames, b) for b in levels])


def surf(source: Path) -> pd.DataFrame:
    """Office-Caltech, as SURF (Saenko et al., 2010; Griffin et al., 2007; Gong et al., 2012)."""

    def domain(file: Path) -> pd.DataFrame:
        stored = loadmat(file)
        counts = pd.DataFrame(stored["fts"].astype(int)).add_prefix("w")
        return counts.assign(label=stored["labels"].ravel(), domain=file.stem)

    return pd.concat(map(domain, sorted(source.glob("Surf/*.mat"))))


def activities(source: Path) -> Arrays:
    """UCI Daily and Sports Activities (Altun, Barshan and Tunçel, 2010).

    A file ACTIVITY/PERSON/SEGMENT.txt holds 5 s of 45 channels. Its row has the channels' means,
    then their standard deviations, minima and maxima.
    """
    files = sorted(source.glob("data/a*/p*/s*.txt"))
    signals = (np.loadtxt(file, delimiter=",") for file in files)
    x = [np.concatenate([s.mean(0), s.std(0), s.min(0), s.max(0)]) for s in signals]
    y, people = np.array([file.parts[-3:-1] for file in files]).T.tolist()
    return {"x": np.array(x, np.float16), "y": np.array(y), "domains": np.array(people)}


def heart(source: Path) -> pd.DataFrame:
    """UCI Heart Disease (Janosi, Steinbrunn, Pfisterer and Detrano; doi:10.24432/C52P4X).

    The copy joins the four hospitals' files, and has renamed the columns.
    """
    names = "id age sex dataset cp trestbps chol fbs restecg thalch exang oldpeak slope ca thal num"
    return pd.read_csv(source / "heart_disease_uci.csv", header=0, names=names.split(), dtype=str)


# Each file, with the GitHub repository that it is derived from
SITES: dict[str, tuple[str, Callable[[Path], pd.DataFrame | Arrays]]] = {
    "gas.csv.gz": ("BrechtDewilde1/BDProject", gas),
    "spoken-digits-mel.npz": ("Jakobovski/free-spoken-digit-dataset", spoken_digits),
    "office-caltech-surf.csv.gz": ("alecamo97/Optimal-Transport-Office-Caltech-dataset", surf),
    "activities.npz": ("faris0007/Daily-and-Sports-Activity-Detection", activities),
    "heart.csv": ("kavisha-nethmini/Heart-Disease-UCI", heart),
}


def cloned(repository: str, sources: Path) -> Path:
    folder = sources / Path(repository).name
    if not folder.exists():
        address = f"https://github.com/{repository}"
        subprocess.run(["git", "clone", "--depth", "1", "--", address, folder], check=True)
    return folder


def write(data: pd.DataFrame | Arrays, path: Path) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        if isinstance(data, dict):
            np.savez_compressed(file, x=data["x"], y=data["y"], domains=data["domains"])
        else:
            data.to_csv(file, index=False, compression="gzip" if path.suffix == ".gz" else None)


def derive(sources: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for name, (repository, read) in SITES.items():
        if (out / name).exists():
            print(f"Kept {out / name}")
        else:
            write(read(cloned(repository, sources)), out / name)
            print(f"Wrote {out / name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sources", type=Path, help="the folder for the repositories")
    parser.add_argument("out", type=Path, help="the folder for the five files")
    derive(**vars(parser.parse_args()))
