"""Converts public architectures, with random weights, for the benchmarks that need unseen networks.

It needs torch, torchvision, timm, transformers, litert-torch and ai-edge-quantizer, which tac-opt
does not. In an environment of their own: python benchmarks/convert_networks.py FOLDER [NAME ...]
"""

import sys
from pathlib import Path

import litert_torch
import numpy as np
import torch

# torchvision's wheel registers against these, which a CPU build of torch lacks.
for _name in () if torch.version.cuda else ("nms", "qnms"):
    torch.library.define(f"torchvision::{_name}", "(Tensor a, Tensor b, float c) -> Tensor")

import timm  # noqa: E402
import torchvision  # noqa: E402
import transformers  # noqa: E402
from ai_edge_quantizer import quantizer, recipe  # noqa: E402


class Called(torch.nn.Module):
    """A network whose inputs or outputs need unwrapping."""

    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, x):
        return self.call(self.network, x)


def image(size):
    return torch.randn(1, 3, size, size)


def tokens(count):
    return torch.randint(0, 1000, (1, count), dtype=torch.int32)


def vision(name, size=224):
    return lambda: (torchvision.models.get_model(name), image(size))


def from_timm(name, size=224):
    return lambda: (timm.create_model(name), image(size))


def from_transformers(kind, sample, part=lambda model: model, model="", **settings):
    def build():
        config = transformers.AutoConfig.for_model(kind, use_cache=False, **settings)
        network = part(getattr(transformers, f"AutoModel{model}").from_config(config))
        return Called(network, lambda network, x: network(x)[0]), sample

    return build


def ssdlite():
    network = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)

    def heads(network, x):
        return tuple(network.head(list(network.backbone(x).values())).values())

    return Called(network, heads), image(320)


def super_resolution():
    nn = torch.nn
    layers = [nn.Conv2d(3, 32, 5, padding=2), nn.GroupNorm(4, 32), nn.PReLU(32)]
    layers += [nn.PixelUnshuffle(2), nn.Conv2d(128, 108, 3, padding=1), nn.PixelShuffle(6)]
    return nn.Sequential(*layers, nn.Hardtanh(0, 1)), image(96)


def warping():
    nn = torch.nn
    layers = [nn.Conv2d(a, b, 3, padding=1) for a, b in [(3, 64), (64, 64), (64, 2)]]

    def warp(layers, x):
        features = layers[1](layers[0](x).relu())
        grid = layers[2](features).tanh().permute(0, 2, 3, 1)
        return nn.functional.grid_sample(features, grid, align_corners=False)

    return Called(nn.ModuleList(layers), warp), image(128)


def vocoder():
    nn = torch.nn
    layers = [nn.Conv1d(80, 256, 5, padding=2, padding_mode="reflect")]
    layers += [nn.InstanceNorm1d(256, affine=True), nn.Mish()]
    layers += [nn.ConvTranspose1d(256, 256, 8, 4, 2), nn.Softplus(), nn.AvgPool1d(3, 2, 1)]
    layers += [nn.Conv1d(256, 512, 3, dilation=2, padding=2, padding_mode="replicate"), nn.GLU(1)]
    layers += [nn.ELU(), nn.Upsample(scale_factor=2), nn.MaxPool1d(3, 2, 1), nn.Conv1d(256, 4, 3)]
    return nn.Sequential(*layers), torch.randn(1, 80, 400)


def lstm_tagger():
    layers = torch.nn.ModuleList([torch.nn.Embedding(1000, 64), torch.nn.LSTM(64, 64)])
    return Called(layers, lambda n, x: n[1](n[0](x.T))[0].log_softmax(-1).argmax(-1)), tokens(12)


WHISPER_BASE = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8}
WHISPER_BASE |= {"encoder_ffn_dim": 2048, "decoder_attention_heads": 8}

# Networks with published times on phones, at the sizes at which those were taken.
TIMED = {
    "vit_base": from_timm("vit_base_patch16_224"),
    "whisper_base_encoder": from_transformers(
        "whisper", torch.randn(1, 80, 3000), lambda model: model.encoder, **WHISPER_BASE
    ),
    "densenet121": vision("densenet121"),
    "mnasnet0_5": vision("mnasnet0_5"),
    "resnet101": vision("resnet101"),
    "resnext50": vision("resnext50_32x4d"),
    "wide_resnet50": vision("wide_resnet50_2"),
    "regnet_x_3_2gf": vision("regnet_x_3_2gf"),
    "regnet_y_800mf": vision("regnet_y_800mf"),
    "efficientnet_b4": vision("efficientnet_b4", 380),
    "efficientnet_lite4": from_timm("efficientnet_lite4", 300),
    "convnext_base": vision("convnext_base"),
    "inception_v4": from_timm("inception_v4", 299),
    "dla102x": from_timm("dla102x"),
    "mobilenet_v4": from_timm("mobilenetv4_conv_medium"),
    "efficientformer": from_timm("efficientformer_l1"),
    "mobilevit_s": from_timm("mobilevit_s", 256),
    "bert_base": from_transformers("bert", tokens(384)),
}
# Networks on which the support rules are tested, and which therefore must not inform them.
UNSEEN = {
    "ssdlite": ssdlite,
    "levit": from_timm("levit_128s"),
    "maxvit": from_timm("maxvit_pico_rw_256", 256),
    "ghostnet_v2_int8": from_timm("ghostnetv2_100"),
    "poolformer_int8_weights": from_timm("poolformer_s12"),
    "gpt2": from_transformers("gpt2", tokens(32), n_layer=4),
    "t5_encoder": from_transformers("t5", tokens(32), lambda model: model.encoder),
    "llama": from_transformers(
        "llama", tokens(32), num_hidden_layers=4, hidden_size=256, num_key_value_heads=8
    ),
    "wav2vec2": from_transformers("wav2vec2", torch.randn(1, 16000), num_hidden_layers=4),
    "lstm_tagger": lstm_tagger,
}

SMALL = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512}
SMALL |= {"num_attention_heads": 4, "vocab_size": 2000}
DECODER = SMALL | {"num_key_value_heads": 2, "pad_token_id": 0}
FALCON = {name: value for name, value in SMALL.items() if name != "intermediate_size"}
# Networks in which blockers were looked for, one after another.
HUNTED = {
    "swin_v2": vision("swin_v2_t", 256),
    "xcit": from_timm("xcit_nano_12_p16_224"),
    "pvt_v2": from_timm("pvt_v2_b0"),
    "coat_lite": from_timm("coat_lite_tiny"),
    "tiny_vit": from_timm("tiny_vit_5m_224"),
    "efficientvit": from_timm("efficientvit_b0"),
    "eva02": from_timm("eva02_tiny_patch14_224"),
    "resnest": from_timm("resnest14d"),
    "hiera": from_timm("hiera_tiny_224"),
    "vit_int8": from_timm("vit_tiny_patch16_224"),
    "segformer": from_transformers("segformer", image(256)),
    "yolos": from_transformers("yolos", image(224), image_size=[256, 320], **SMALL),
    "detr": from_transformers("detr", image(256), encoder_layers=2, decoder_layers=2),
    "moonshine": from_transformers("moonshine", torch.randn(1, 16000), lambda model: model.encoder),
    "sam_encoder": from_timm("samvit_base_patch16_224"),
    "crossvit": from_timm("crossvit_tiny_240", 240),
    "mvit_v2": from_timm("mvitv2_tiny"),
    "segformer_int8_stored": from_transformers("segformer", image(256)),
    "roberta_int8_stored": from_transformers("roberta", tokens(64), **SMALL),
    "roberta_int8_weights": from_transformers("roberta", tokens(64), **SMALL),
    "bloom": from_transformers("bloom", tokens(32), n_layer=2, hidden_size=512, vocab_size=2000),
    "super_resolution": super_resolution,
    "conformer": from_transformers("wav2vec2-conformer", torch.randn(1, 16000), **SMALL),
    "distilbert": from_transformers("distilbert", tokens(64).long(), n_layers=2, vocab_size=2000),
    "roberta": from_transformers("roberta", tokens(64), **SMALL),
    "deberta": from_transformers(
        "deberta-v2", tokens(32), relative_attention=True, pos_att_type=["p2c", "c2p"], **SMALL
    ),
    "clip_text": from_transformers("clip_text_model", tokens(32), **SMALL),
    "qwen3": from_transformers("qwen3", tokens(32), **DECODER),
    "gpt_neox": from_transformers("gpt_neox", tokens(32), **SMALL),
    "mobilevit": from_timm("mobilevit_xxs", 256),
    "fastvit": from_timm("fastvit_sa12", 256),
    "focalnet": from_timm("focalnet_tiny_srf"),
    "gcvit": from_timm("gcvit_xxtiny"),
    "beit": from_timm("beit_base_patch16_224"),
    "convit": from_timm("convit_tiny"),
    "pit": from_timm("pit_ti_224"),
    "nest": from_timm("nest_tiny"),
    "tnt": from_timm("tnt_s_patch16_224"),
    "efficientformer_v2": from_timm("efficientformerv2_s0"),
    "repvit": from_timm("repvit_m0_9"),
    "sknet": from_timm("skresnet18"),
    "botnet": from_timm("botnet26t_256", 256),
    "lambda": from_timm("lambda_resnet26t", 256),
    "coatnet": from_timm("coatnet_nano_rw_224"),
    "gmlp": from_timm("gmlp_ti16_224"),
    "convnext_v2": from_timm("convnextv2_atto"),
    "nfnet": from_timm("nf_regnet_b0", 192),
    "mambaout": from_timm("mambaout_femto"),
    "tresnet": from_timm("tresnet_m"),
    "hrnet": from_timm("hrnet_w18_small"),
    "visformer": from_timm("visformer_tiny"),
    "efficientvit_m": from_timm("efficientvit_m0"),
    "grid_sample": warping,
    "vocoder": vocoder,
    "albert": from_transformers("albert", tokens(64), **SMALL),
    "mobilebert": from_transformers("mobilebert", tokens(64), num_hidden_layers=2, vocab_size=2000),
    "modernbert": from_transformers("modernbert", tokens(64), pad_token_id=0, **SMALL),
    "phi": from_transformers("phi", tokens(32), **DECODER),
    "opt": from_transformers("opt", tokens(32), word_embed_proj_dim=256, **SMALL),
    "gptj": from_transformers(
        "gptj", tokens(32), n_embd=256, n_layer=2, n_head=4, rotary_dim=32, vocab_size=2000
    ),
    "falcon": from_transformers("falcon", tokens(32), **FALCON),
    "convbert": from_transformers("convbert", tokens(64), embedding_size=256, **SMALL),
    "ast": from_transformers(
        "audio-spectrogram-transformer", torch.randn(1, 128, 128), max_length=128, **SMALL
    ),
    "siglip": from_transformers("siglip_vision_model", image(224), **SMALL),
}
# Networks on which the rewrites are tested, and which therefore must not inform them.
ASIDE = {
    "davit": from_timm("davit_tiny"),
    "cait": from_timm("cait_xxs24_224"),
    "twins": from_timm("twins_svt_small"),
    "depth_anything": from_transformers("depth_anything", image(266), model="ForDepthEstimation"),
    "wavlm": from_transformers("wavlm", torch.randn(1, 16000), **SMALL),
    "mpnet": from_transformers("mpnet", tokens(64), **SMALL),
    "gemma2": from_transformers("gemma2", tokens(32), head_dim=64, **DECODER),
}
# By what follows "_int8" in a name. Stored weights are read through a DEQUANTIZE.
RECIPES = {
    "": recipe.static_wi8_ai8,
    "_weights": recipe.dynamic_wi8_afp32,
    "_stored": recipe.weight_only_wi8_afp32,
}
GROUPS = {"timed": TIMED, "unseen": UNSEEN, "hunted": HUNTED, "aside": ASIDE}


def quantize(path: Path, sample: np.ndarray) -> None:
    is_static = path.stem.endswith("_int8")
    job = quantizer.Quantizer(str(path))
    job.load_quantization_recipe(RECIPES[path.stem.partition("_int8")[2]]())
    ranges = job.calibrate({"serving_default": [{"args_0": sample}]}) if is_static else None
    path.write_bytes(bytes(job.quantize(ranges).quantized_model))


def as_if_trained(network: torch.nn.Module) -> None:
    """Fresh scales of 1 and offsets of 0 would be converted away, and zeros would hide errors."""
    for parameter in network.parameters():
        if (parameter == parameter.flatten()[0]).all():
            parameter.data += torch.randn_like(parameter) * 0.05


def main() -> None:
    for group, networks in GROUPS.items():
        for name in [name for name in networks if name in (sys.argv[2:] or networks)]:
            path = Path(sys.argv[1], group, f"{name}.tflite")
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.manual_seed(0)
            network, sample = networks[name]()
            if networks in (HUNTED, ASIDE):
                as_if_trained(network)
            litert_torch.convert(network.eval(), (sample,)).export(str(path))
            if "_int8" in name:
                quantize(path, sample.numpy())
            print(path)


if __name__ == "__main__":
    main()
