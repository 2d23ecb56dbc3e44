"""Downloads trained models from Hugging Face, converts them, and writes real inputs for them.

It needs torch, transformers, litert-torch and pillow, and for ResNet timm, which tac-opt does not.
In an environment of their own:
python benchmarks/convert_trained.py FOLDER [NAME ...] [--photos DIR]

Beside NAME.tflite, NAME.seen.npz is for tac-opt and NAME.unseen.npz for judging it. Sentences are
from Debian's `fortunes`, speech from its `asterisk-core-sounds-en-wav`, and photos are any JPEGs.
"""

import argparse
import random
import wave
from functools import partial
from pathlib import Path

import litert_torch
import numpy as np
import torch
import transformers as hub
from PIL import Image, ImageOps
from scipy.signal import resample_poly

# torchvision's wheel registers against these, which a CPU build of torch lacks.
for _name in () if torch.version.cuda else ("nms", "qnms"):
    torch.library.define(f"torchvision::{_name}", "(Tensor a, Tensor b, float c) -> Tensor")

SEEN = UNSEEN = 32
TOKENS, RATE = 64, 16_000


class Called(torch.nn.Module):
    """A network with plain tensors for inputs and its output."""

    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, *inputs):
        return self.call(self.network, *inputs)


def shuffled(items, count):
    return random.Random(0).sample(sorted(items), count)


def sentences(count):
    topics = ("literature", "science", "people", "wisdom", "work", "computers")
    files = (path for topic in topics for path in Path("/usr/share/games/fortunes").glob(topic))
    sayings = (saying for path in files for saying in path.read_text("latin-1").split("\n%\n"))
    return shuffled({" ".join(saying.split()) for saying in sayings} - {""}, count)


def photos(folder, count, size=224):
    opened = (Image.open(path).convert("RGB") for path in shuffled(folder.glob("*.JPEG"), count))
    pixels = np.stack([ImageOps.fit(image, (size, size)) for image in opened]) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return [pixels.transpose(0, 3, 1, 2).astype(np.float32)]


def recordings(count, seconds):
    for path in shuffled(Path("/usr/share/asterisk/sounds/en_US_f_Allison").glob("*.wav"), count):
        with wave.open(str(path)) as file:
            sound = np.frombuffer(file.readframes(8000 * seconds), np.int16) / 32768
        sound = resample_poly(sound, 2, 1).astype(np.float32)
        yield np.pad(sound, (0, RATE * seconds - len(sound)))


def text(name, kind=hub.AutoModel, tokens=TOKENS, result=lambda output: output[0]):
    def build(_):
        tokenizer = hub.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        sizes = {"padding": "max_length", "truncation": True, "max_length": tokens}
        encoded = tokenizer(sentences(SEEN + UNSEEN), **sizes)
        network = kind.from_pretrained(name, dtype=torch.float32)
        network.config.use_cache = False
        columns = [np.array(encoded[key], np.int32) for key in ("input_ids", "attention_mask")]
        return Called(network, lambda n, ids, mask: result(n(ids, attention_mask=mask))), columns

    return build


def vision(name, output=0, kind=hub.AutoModel, size=224):
    def build(folder):
        network = Called(kind.from_pretrained(name), lambda n, pixels: n(pixels)[output])
        return network, photos(folder, SEEN + UNSEEN, size)

    return build


def resnet18(folder):
    """With more photos, since it is also judged by its top-1 agreement."""
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True), photos(folder, SEEN + 500)


def whisper(_, name="openai/whisper-tiny", seconds=5):
    """The encoder, for short clips."""
    encoder, frames = hub.WhisperModel.from_pretrained(name).encoder, 50 * seconds
    encoder.config.max_source_positions = frames
    kept = encoder.embed_positions.weight[:frames]
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(kept)
    extract = hub.WhisperFeatureExtractor.from_pretrained(name)
    features = extract([*recordings(SEEN + UNSEEN, seconds)], sampling_rate=RATE).input_features
    return Called(encoder, lambda n, x: n(x)[0]), [np.array(features)[..., : 2 * frames]]


def wav2vec2(_, name="facebook/wav2vec2-base-960h"):
    extract = hub.Wav2Vec2FeatureExtractor.from_pretrained(name)
    sounds = extract([*recordings(SEEN + UNSEEN, 1)], sampling_rate=RATE).input_values
    return Called(hub.Wav2Vec2ForCTC.from_pretrained(name), lambda n, x: n(x)[0]), [
        np.array(sounds)
    ]


def flan_t5(_, name="google/flan-t5-small"):
    """The encoder and the decoder, which is given the sentence's first tokens."""
    called, (ids, mask) = text(name, hub.T5ForConditionalGeneration, 32)(None)
    started = np.concatenate([0 * ids[:, :1], ids[:, :7]], 1)
    whole = Called(called.network, lambda n, i, m, d: n(i, m, decoder_input_ids=d)[0])
    return whole, [ids, mask, started]


SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODELS = {
    "minilm": text("sentence-transformers/all-MiniLM-L6-v2"),
    "distilbert_sst2": text(SENTIMENT, hub.AutoModelForSequenceClassification),
    "flan_t5_encoder": text("google/flan-t5-small", hub.T5EncoderModel),
    "distilgpt2": text("distilbert/distilgpt2", hub.AutoModelForCausalLM, 32),
    "dinov2_small": vision("facebook/dinov2-small"),
    "dinov2_embedding": vision("facebook/dinov2-small", "pooler_output"),
    "resnet18": resnet18,
    "whisper_tiny_encoder": whisper,
    "t5_encoder": text("google-t5/t5-small", hub.T5EncoderModel),
    "bert_ner": text("dslim/bert-base-NER", hub.AutoModelForTokenClassification, 32),
    "wav2vec2": wav2vec2,
    "smollm2": text("HuggingFaceTB/SmolLM2-135M-Instruct", hub.AutoModelForCausalLM, 16),
    "whisper_base_encoder": partial(whisper, name="openai/whisper-base"),
    "roberta": text("FacebookAI/roberta-base", tokens=32),
    "resnet50": vision("microsoft/resnet-50", "pooler_output"),
    "e5": text("intfloat/e5-small-v2"),
    "gpt2": text("openai-community/gpt2", hub.AutoModelForCausalLM, 32),
    "mpnet": text("sentence-transformers/all-mpnet-base-v2", tokens=32),
    "squad": text(SQUAD, hub.AutoModelForQuestionAnswering),
    "reranker": text(RERANKER, hub.AutoModelForSequenceClassification),
    "flan_t5": flan_t5,
    "vit": vision("google/vit-base-patch16-224", kind=hub.AutoModelForImageClassification),
    "detr": vision("facebook/detr-resnet-50", "logits", hub.AutoModelForObjectDetection, 256),
}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--photos", type=Path)
    asked = parser.parse_intermixed_args()
    asked.folder.mkdir(parents=True, exist_ok=True)
    for name in asked.names:
        network, columns = MODELS[name](asked.photos)
        for part, rows in (("seen", slice(SEEN)), ("unseen", slice(SEEN, None))):
            arrays = {f"args_{n}": column[rows] for n, column in enumerate(columns)}
            np.savez(asked.folder / f"{name}.{part}.npz", **arrays)
        sample = tuple(torch.from_numpy(column[:1].copy()) for column in columns)
        litert_torch.convert(network.eval(), sample).export(str(asked.folder / f"{name}.tflite"))


if __name__ == "__main__":
    main()
