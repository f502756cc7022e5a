"""From speech to text on the Free Spoken Digit Dataset, scored by 1:5 matching against other words.

--data holds its {digit}_{speaker}_{index}.wav files, loose or zipped. It needs sentence-transformers.

    python recipes/spoken_digits.py --data path/to/fsdd
"""

import io
import wave

import numpy as np
import torch
import torch.nn.functional as F
from comparison import Embed, compare, embed_texts, parse_arguments, read_files

from mirepr.evaluation import retrieval

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WINDOW, BANDS, STEPS = 256, 24, 12


def speech_features(wav: bytes) -> np.ndarray:
    """A log-mel spectrogram with the silence at its ends cut off, stretched to a fixed length."""
    with wave.open(io.BytesIO(wav)) as file:
        rate = file.getframerate()
        samples = torch.tensor(np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15).float()
    power = samples.stft(WINDOW, WINDOW // 4, window=torch.hann_window(WINDOW), return_complex=True).abs() ** 2
    mels = torch.log1p(torch.linspace(0, rate / 2, len(power)) / 700)
    centres = torch.linspace(0, mels[-1], BANDS + 2)
    bands = (1 - (mels - centres[1:-1, None]).abs() / centres[1]).clamp_min(0) @ power
    loud = (bands.sum(0) > 1e-3 * bands.sum(0).max()).nonzero()
    spectrogram = (bands[:, loud.min() : loud.max() + 1] / bands.max() + 1e-5).log()
    # Each band's mean mostly reflects the speaker and the microphone, so it is kept apart from the rest.
    level = spectrogram.mean(1, keepdim=True)
    return torch.cat([F.adaptive_avg_pool1d(spectrogram - level, STEPS), level], dim=1).flatten().numpy()


def main() -> None:
    args = parse_arguments(__doc__, "spoken_digits")
    files = read_files(args.data, "*_*_*.wav")
    digits, speakers, takes = np.array([name.removesuffix(".wav").split("_") for name in files]).T
    digits, speech, words = (
        digits.astype(int),
        np.stack([speech_features(x) for x in files.values()]),
        embed_texts(WORDS),
    )

    def score(embed_a: Embed, embed_b: Embed, rows: np.ndarray) -> dict[str, float]:
        result = retrieval(embed_a(speech[rows]), embed_b(words), digits[rows], np.arange(10), matching=[5])
        return {"1:5 matching": result.matching[5], "among all ten": result.hit_rate[1]}

    def official(_: int) -> dict[str, np.ndarray]:
        return {"test": takes.astype(int) < 5}

    def new_speaker(seed: int) -> dict[str, np.ndarray]:
        """Each seed holds out another speaker."""
        return {"test": speakers == np.roll(np.unique(speakers), -seed)[0]}

    compare(args, speech, words[digits], score, official, "official-")
    compare(args, speech, words[digits], score, new_speaker, "new-speaker-")


if __name__ == "__main__":
    main()
