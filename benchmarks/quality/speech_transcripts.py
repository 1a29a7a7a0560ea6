"""Compare our transcripts with those of transformers' pipeline.

A checkpoint is compared as it comes. A run is exported first, and the pipeline runs the export.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import transformers

from steadytrain.cli import main as command
from steadytrain.data import read_audio, read_speech

RATE = 16_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name, or a run")
    parser.add_argument("corpus", help="a folder with a test split, or a manifest")
    parser.add_argument("--language", help="for a multilingual Whisper checkpoint")
    args = parser.parse_args()
    overrides = [f"model.language={args.language}"] if args.language else []
    options: dict[str, Any] = {"language": args.language} if args.language else {}
    with tempfile.TemporaryDirectory() as scratch:
        command(["eval", args.model, args.corpus, *overrides, "--out", scratch])
        rows = map(json.loads, Path(scratch, "test.jsonl").read_text().splitlines())
        ours, theirs = {row["id"]: row["hypothesis"] for row in rows}, args.model
        if Path(args.model, "config.yaml").exists():
            command(["export", args.model, "--format", "transformers", "--out", theirs := scratch])
        pipeline: Any = transformers.pipeline(
            "automatic-speech-recognition", theirs, device="cpu", dtype="float32"
        )
    is_whisper = pipeline.model.config.model_type == "whisper"
    if is_whisper and theirs == args.model:  # its default is a beam of 5; an export stores ours
        options["num_beams"] = 1
    generation = {"generate_kwargs": options} if options else {}

    utterances = list(read_speech(args.corpus, "test") or ())
    clips = [read_audio(utterance.clip, RATE).numpy() for utterance in utterances]
    texts = [" ".join(pipeline(clip, **generation)["text"].split()) for clip in clips]
    differing = [(ours[u.id], t) for u, t in zip(utterances, texts, strict=True) if ours[u.id] != t]
    print(f"equal transcripts: {len(texts) - len(differing)} of {len(texts)}", *differing, sep="\n")


if __name__ == "__main__":
    main()
