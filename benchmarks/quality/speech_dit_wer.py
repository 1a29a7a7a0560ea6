"""How well a run of asr_ctc understands a run of speech_dit, on strings of one to three digits."""

import argparse

import jiwer
import numpy as np

import steadytrain
from steadytrain.data import Utterance, read_audio, read_speech
from steadytrain_recipes import SPOKEN_DIGITS
from steadytrain_recipes.speech_dit.features import Mel

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
STRINGS_OF_A_LENGTH = 60


def report(title: str, pairs: list[tuple[str, str]]) -> None:
    references, hypotheses = map(list, zip(*pairs, strict=True))
    words = len(" ".join(references).split())
    wer = jiwer.wer(references, hypotheses)
    print(f"{title:32} WER {wer:6.1%}  {len(references)} strings, {words} words")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tts", help="a run of recipe=speech_dit on the embedded digits")
    parser.add_argument("asr", help="a run of recipe=asr_ctc on them")
    parser.add_argument("overrides", nargs="*", help="for the first, such as sampling.guidance=3")
    parser.add_argument("--split", choices=["valid", "test"], default="test", help="tune on valid")
    args = parser.parse_args()
    tts, asr = steadytrain.load(args.tts, *args.overrides), steadytrain.load(args.asr)

    rng, pairs = np.random.default_rng(list(args.split.encode())), []
    for length in [1, 2, 3] * STRINGS_OF_A_LENGTH:
        text = " ".join(rng.choice(DIGITS, length))
        tts.config.seed = int(rng.integers(2**32))
        pairs.append((text, asr.transcribe(*tts.speak(text))))
    trained_on = {utterance.text for utterance in read_speech(SPOKEN_DIGITS, "train") or []}
    report("Generated", pairs)
    report("  those not among training texts", [p for p in pairs if p[0] not in trained_on])

    mel, rate = Mel(tts.config.features), tts.config.features.sample_rate
    real: list[Utterance] = list(read_speech(SPOKEN_DIGITS, args.split) or [])
    clips = [(u.text, read_audio(u.clip, rate)) for u in real if len(u.text.split()) <= 3]
    rebuilt = [(text, mel.decode(mel.encode(audio))) for text, audio in clips]
    for title, spoken in {"Real features, by Griffin-Lim": rebuilt, "Real audio": clips}.items():
        report(title, [(text, asr.transcribe(audio, rate)) for text, audio in spoken])


if __name__ == "__main__":
    main()
