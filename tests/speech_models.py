"""Tiny random checkpoints of transformers' speech models."""

import json

import tokenizers
import transformers
from safetensors.torch import save_file

VOCABULARY = [*"|DOREMIFA", "<unk>", "<pad>"]  # the blank last, as fine-tuning guides have it
MARKS = ["startoftranscript", "en", "zh", "de", "translate", "transcribe"]
MARKS += ["startofprev", "nospeech", "notimestamps"]
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "initializer_range": 0.1}
_WAVEFORM = {"conv_dim": [16] * 3, "conv_kernel": [20, 8, 8], "conv_stride": [10, 8, 4]}
_WAVEFORM |= {"num_conv_pos_embeddings": 3, "num_conv_pos_embedding_groups": 2}


def write_whisper(folder):
    """Its window is 2 seconds, and each byte is a token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = [*alphabet, "Ġd", "Ġr", "Ġm", "Ġf", "<|endoftext|>"]
    tokenizer = transformers.WhisperTokenizer(
        {token: n for n, token in enumerate(vocabulary)}, [("Ġ", letter) for letter in "drmf"]
    )
    tokenizer.add_tokens([f"<|{mark}|>" for mark in MARKS], special_tokens=True)
    tokenizer.add_tokens([f"<|{0.02 * frame:.2f}|>" for frame in range(101)])
    ids = {mark: tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for mark in [*MARKS, "endoftext"]}
    special = {f"{role}_token_id": ids["endoftext"] for role in ("pad", "bos", "eos")}
    special["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        num_mel_bins=16,
        d_model=32,
        max_source_positions=100,
        max_target_positions=24,
        init_std=0.1,
        **sizes | special,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.proj_out.weight.data[ids["notimestamps"] + 1 :] *= 0.1  # no times, unless asked for
    model.save_pretrained(folder)
    generation = special | {"max_length": 24, "is_multilingual": True}
    generation["lang_to_id"] = {f"<|{code}|>": ids[code] for code in ("en", "zh", "de")}
    generation["task_to_id"] = {task: ids[task] for task in ("translate", "transcribe")}
    generation["no_timestamps_token_id"] = ids["notimestamps"]
    generation["suppress_tokens"] = [vocabulary.index("("), *(ids[m] for m in MARKS)]
    generation["begin_suppress_tokens"] = [vocabulary.index("Ġ"), ids["endoftext"]]
    (folder / "generation_config.json").write_text(json.dumps(generation))
    tokenizer.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=2).save_pretrained(folder)


def write_ctc(folder, kind, **settings):
    """Returns the model, its feature extractor and its tokenizer."""
    folder.mkdir(exist_ok=True)
    (vocabulary := folder / "vocab.json").write_text(json.dumps(_ids(VOCABULARY)))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(vocabulary, bos_token=None, eos_token=None)
    extractor, sizes = transformers.Wav2Vec2FeatureExtractor(), _SIZES | _WAVEFORM
    if kind == "wav2vec2-bert":
        extractor = transformers.SeamlessM4TFeatureExtractor()
        sizes = _SIZES | {"output_hidden_size": 32, "conv_depthwise_kernel_size": 3}
    elif kind in ("parakeet_ctc", "lasr_ctc"):
        vocabulary.unlink()
        name, tokenizer = kind.removesuffix("_ctc").title(), _subwords()
        extractor = getattr(transformers, f"{name}FeatureExtractor")(feature_size=16)
        sizes = _SIZES | {"num_mel_bins": 16, "subsampling_conv_channels": 8}
        sizes |= {"subsampling_factor": 4} if kind == "parakeet_ctc" else {}
        sizes = {"encoder_config": sizes, "initializer_range": 0.1}
    sizes |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings, ctc_loss_reduction="sum")
    model = transformers.AutoModelForCTC.from_config(config).eval()
    for part in (model, extractor, tokenizer):
        part.save_pretrained(folder)
    return model, extractor, tokenizer


def write_mms(folder):
    """With adapters for `eng` and for `pol`, which has more letters."""
    stable = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "adapter_attn_dim": 4}
    languages = {"pol": ["<pad>", "<unk>", *"|doremifałą"], "eng": VOCABULARY}
    for language, tokens in languages.items():
        model = write_ctc(folder, "wav2vec2", vocab_size=len(tokens), pad_token_id=0, **stable)[0]
        adapter = {name: tensor.detach() for name, tensor in model._get_adapters().items()}
        save_file(adapter, folder / f"adapter.{language}.safetensors", {"format": "pt"})
    vocabulary = folder / "vocab.json"
    vocabulary.write_text(json.dumps({name: _ids(tokens) for name, tokens in languages.items()}))
    settings = {
        "tokenizer_class": "Wav2Vec2CTCTokenizer",
        "target_lang": "eng",
        "pad_token": "<pad>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _ids(tokens):
    return {token: number for number, token in enumerate(tokens)}


def _subwords():
    merges = [("▁", "d"), ("▁d", "o"), ("r", "e")]
    pieces = ["<unk>", *"▁doremifa", *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(_ids(pieces), merges, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    return transformers.ParakeetTokenizer(
        tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>"
    )
