"""Make a small corpus of real 8 kHz speech: those of AN4's utterances that hold only digits."""

import argparse
import json
from pathlib import Path

import soundfile

from steadytrain.data import read_audio, read_speech

DIGITS = {"ZERO", "OH", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE"}
RATE = 8000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("an4", type=Path, help="the folder that holds etc/ and wav/")
    parser.add_argument("out", type=Path, help="gets train.jsonl, test.jsonl and the audio")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        rows = []
        for utterance in read_speech(args.an4, split) or []:
            if set(utterance.text.split()) <= DIGITS:
                file = f"{utterance.id}.wav"
                soundfile.write(args.out / file, read_audio(utterance.clip, RATE).numpy(), RATE)
                row = {"audio_filepath": file, "text": utterance.text, "speaker": utterance.speaker}
                rows.append(json.dumps(row) + "\n")
        (args.out / f"{split}.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    main()
