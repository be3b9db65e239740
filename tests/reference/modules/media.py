"""Record PyTorch's results for the cases of tests/modules/media.rs: all of them, or those that are named.

Beside what `record.py` needs, this needs timm and torchvision.
"""

import re
import sys
from collections.abc import Callable
from typing import Any

import timm.layers
import timm.models
import torch
import transformers
from record import Tensors, config_of, features, ids, record
from transformers.core_model_loading import revert_weight_conversion

Rename = Callable[[Tensors], Tensors]
CASES: dict[str, Callable[[str], None]] = {}


def case(*names: str) -> Callable[[Callable[[str], None]], None]:
    return lambda run: CASES.update(dict.fromkeys(names, run))


def two_images(side: int, sample: int) -> torch.Tensor:
    return features([2, 3, side, side], sample)


def two_texts(sample: int) -> torch.Tensor:
    return torch.cat([ids(sample), ids(sample + 1)])


def keys_for(kind: Any, keys: dict[str, Any], **own: Any) -> dict[str, Any]:
    """Those of a case's keys that this kind of configuration has. A nested one is given the tiny sizes here."""
    known = kind().to_dict()
    given = {key: value for key, value in (config_of("") | keys).items() if key in known}
    return {key: float(value) if isinstance(known[key], float) else value for key, value in given.items()} | own


def configured(kind: Any, keys: dict[str, Any], **own: Any) -> Any:
    return kind(**keys_for(kind, keys, **own))


def decoder_keys(kind: Any, keys: dict[str, Any], **own: Any) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": float(config_of("")["rope_theta"])}
    return keys_for(kind, keys, rope_parameters=rope, **own)


def llama_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """candle's LLaMA has these built in."""
    return decoder_keys(transformers.LlamaConfig, keys, attention_bias=False, mlp_bias=False, hidden_act="silu")


def after_places(count: int, sample: int) -> torch.Tensor:
    """A text after the places for an image or a sound, which have the id 0."""
    return torch.nn.functional.pad(ids(sample), (count, 0))


def renamed(tensors: Tensors, *rules: tuple[str, Any]) -> Tensors:
    for pattern, replacement in rules:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def as_saved(model: Any, *rules: tuple[str, Any], without: str = "$^") -> Rename:
    """The names of the Hub's files, which are not those that transformers has in memory."""

    def rename(tensors: Tensors) -> Tensors:
        saved = renamed(revert_weight_conversion(model, tensors), *rules)
        return {name: tensor for name, tensor in saved.items() if not re.search(without, name)}

    return rename


def with_statistics(model: torch.nn.Module) -> torch.nn.Module:
    """Give the batch norms running statistics that change their input."""
    torch.manual_seed(2)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean = 0.2 * torch.randn(layer.num_features)
            layer.running_var = 0.7 + torch.rand(layer.num_features)
    return model


def keep_fixed(embedding: torch.nn.Embedding, is_saved: bool) -> None:
    """A table of sinusoids is a parameter that PyTorch does not train, and so must not be drawn anew."""
    table = embedding.weight.data
    del embedding.weight
    embedding.register_buffer("weight", table, persistent=is_saved)


@case("vit")
def vit(name: str) -> None:
    model = transformers.ViTForImageClassification(configured(transformers.ViTConfig, config_of(name), num_labels=3))
    record(name, model, lambda at: model(two_images(8, at)).logits, as_saved(model))


@case("segformer", "segformer.segments")
def segformer(name: str) -> None:
    config = configured(transformers.SegformerConfig, config_of(name), num_labels=3)
    if name == "segformer":
        model, size = transformers.SegformerForImageClassification(config), [8, 8]
    else:
        model, size = with_statistics(transformers.SegformerForSemanticSegmentation(config)), [12, 20]
    record(name, model, lambda at: model(features([2, 3, *size], at)).logits, as_saved(model))


@case("dinov2")
def dinov2(name: str) -> None:
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 42, "patch_size": 14}
    config = transformers.Dinov2Config(**sizes, num_labels=3, use_mask_token=False)
    model = transformers.Dinov2ForImageClassification(config)
    as_metas = as_saved(
        model,
        (r"^dinov2\.(embeddings\.)?", ""),
        ("position_embeddings", "pos_embed"),
        (r"patch_embeddings\.projection", "patch_embed.proj"),
        (r"encoder\.layer", "blocks"),
        (r"attention\.output\.dense", "attn.proj"),
        (r"attention\.attention", "attn"),
        (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
        ("^layernorm", "norm"),
        ("^classifier", "head"),
    )

    def with_one_projection(tensors: Tensors) -> Tensors:
        tensors = as_metas(tensors)
        for query in [key for key in tensors if ".query." in key]:
            parts = [tensors.pop(query.replace("query", part)) for part in ("query", "key", "value")]
            tensors[query.replace("query", "qkv")] = torch.cat(parts)
        return tensors

    record(name, model, lambda at: model(features([2, 3, 28, 56], at)).logits, with_one_projection)


@case("resnet", "resnet.bottleneck")
def resnet(name: str) -> None:
    kind, width = ("basic", 2) if name == "resnet" else ("bottleneck", 8)
    widths = [width * times for times in (1, 2, 4, 8)]
    config = transformers.ResNetConfig(
        embedding_size=2, hidden_sizes=widths, depths=[2, 1, 1, 1], layer_type=kind, num_labels=3
    )
    model = with_statistics(transformers.ResNetForImageClassification(config))
    as_torchvisions = as_saved(
        model,
        (r"resnet\.embedder\.embedder", "layer.0"),
        (r"resnet\.encoder\.stages\.(\d)\.layers", lambda found: f"layer{int(found[1]) + 1}"),
        (r"layer\.(\d)\.convolution", lambda found: f"conv{int(found[1]) + 1}"),
        (r"layer\.(\d)\.normalization", lambda found: f"bn{int(found[1]) + 1}"),
        (r"shortcut\.convolution", "downsample.0"),
        (r"shortcut\.normalization", "downsample.1"),
        (r"classifier\.1", "fc"),
    )
    record(name, model, lambda at: model(two_images(36, at)).logits, as_torchvisions)


@case("convmixer")
def convmixer(name: str) -> None:
    model = with_statistics(timm.models.ConvMixer(dim=4, depth=2, kernel_size=3, patch_size=2, num_classes=3))
    rules = (r"^stem\.", ""), (r"^blocks\.(\d)", lambda found: str(int(found[1]) + 3)), ("^head", "7")
    record(name, model, lambda at: model(two_images(8, at)), lambda tensors: renamed(tensors, *rules))


@case("convnext")
def convnext(name: str) -> None:
    keys = config_of(name)
    model = timm.models.ConvNeXt(depths=keys["blocks"], dims=keys["channels"], num_classes=3, use_grn=True)
    record(name, model, lambda at: model(features([1, 3, 64, 64], at)))


@case("repvgg")
def repvgg(name: str) -> None:
    keys = config_of(name)
    blocks = timm.models.byobnet._rep_vgg_bcfg(keys["stages"], [keys["a"]] * 3 + [keys["b"]], keys["groups"])
    config = timm.models.ByoModelCfg(blocks=blocks, stem_type="rep", stem_chs=int(64 * keys["a"]))
    model = with_statistics(timm.models.ByobNet(config, num_classes=3))
    record(name, model, lambda at: model(features([1, 3, 40, 40], at)))


@case("vgg")
def vgg(name: str) -> None:
    model = timm.models.VGG([4, 4, "M", 4, "M"], num_classes=3)
    model.pre_logits, model.head = timm.models.vgg.ConvMlp(4, 8, 7), timm.layers.ClassifierHead(8, 3)
    record(name, model, lambda at: model(two_images(28, at)))


@case("whisper")
def whisper(name: str) -> None:
    config = configured(transformers.WhisperConfig, config_of(name), decoder_start_token_id=1, tie_word_embeddings=True)
    model = transformers.WhisperForConditionalGeneration(config)
    keep_fixed(model.model.encoder.embed_positions, is_saved=False)

    def forward(at: int) -> torch.Tensor:
        return model(features([2, 3, 8], at), decoder_input_ids=two_texts(at)).logits

    record(name, model, forward, as_saved(model, without="proj_out"))


@case("voxtral")
def voxtral(name: str) -> None:
    keys = config_of(name)
    config = transformers.VoxtralConfig(
        audio_config=keys_for(transformers.VoxtralEncoderConfig, keys["audio_config"]),
        text_config=llama_keys(keys["text_config"]),
        audio_token_id=0,
        tie_word_embeddings=False,
    )
    model = transformers.VoxtralForConditionalGeneration(config)
    keep_fixed(model.get_submodule("model.audio_tower.embed_positions"), is_saved=True)

    def forward(at: int) -> torch.Tensor:
        return model(after_places(2, at), input_features=features([1, 3, 8], at)).logits[:, -1]

    record(name, model, forward, as_saved(model))


@case("clip", "siglip", "chinese_clip")
def two_towers(name: str) -> None:
    family, text_activation, vision_activation = {
        "clip": ("CLIP", "quick_gelu", "quick_gelu"),
        "siglip": ("Siglip", "gelu", "gelu"),
        "chinese_clip": ("ChineseCLIP", "gelu", "quick_gelu"),
    }[name]
    keys = config_of(name)
    # candle's CLIP has transformers' default built in.
    eps = {"layer_norm_eps": 1e-5} if name == "clip" else {}

    def tower(kind: str, activation: str) -> dict[str, Any]:
        config = getattr(transformers, f"{family}{kind}Config")
        return keys_for(config, keys[f"{kind.lower()}_config"], hidden_act=activation, **eps)

    text, vision = tower("Text", text_activation), tower("Vision", vision_activation)
    text |= {"projection_size": 8} if name == "siglip" else {}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision, projection_dim=4)
    model = getattr(transformers, f"{family}Model")(config)

    def forward(at: int) -> torch.Tensor:
        return model(input_ids=two_texts(at), pixel_values=two_images(8, at)).logits_per_text

    record(name, model, forward, as_saved(model))


@case("trocr")
def trocr(name: str) -> None:
    keys = config_of(name)
    encoder = transformers.ViTModel(configured(transformers.ViTConfig, keys["encoder"]), add_pooling_layer=False)
    decoder = transformers.TrOCRForCausalLM(configured(transformers.TrOCRConfig, keys["decoder"]))
    model = transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder)
    record(name, model, lambda at: model(two_images(12, at), decoder_input_ids=two_texts(at)).logits, as_saved(model))


@case("blip")
def blip(name: str) -> None:
    keys = config_of(name)
    text = keys_for(transformers.BlipTextConfig, keys["text_config"], sep_token_id=2)
    vision = keys_for(transformers.BlipVisionConfig, keys["vision_config"])
    config = transformers.BlipConfig(text_config=text, vision_config=vision, tie_word_embeddings=False)
    model = transformers.BlipForConditionalGeneration(config)
    # The Hub's files have one bias under two names, of which candle reads this one.
    model.text_decoder.cls.predictions.bias = None
    names = as_saved(model, (r"predictions\.decoder\.bias", "predictions.bias"))
    record(name, model, lambda at: model(features([1, 3, 8, 8], at), ids(at)).logits, names)


def with_tower(model: Any, without: str = "$^") -> Rename:
    return as_saved(model, (r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model."), without=without)


@case("paligemma")
def paligemma(name: str) -> None:
    keys = config_of(name)
    config = transformers.PaliGemmaConfig(
        text_config=decoder_keys(transformers.GemmaConfig, keys["text_config"], tie_word_embeddings=True),
        vision_config=keys_for(transformers.SiglipVisionConfig, keys["vision_config"], vision_use_head=False),
        image_token_index=0,
        projection_dim=8,
        hidden_size=8,
    )
    model = transformers.PaliGemmaForConditionalGeneration(config)

    def forward(at: int) -> torch.Tensor:
        prompt = after_places(4, at)
        return model(prompt, features([1, 3, 8, 8], at), token_type_ids=0 * prompt).logits[:, -1:]

    record(name, model, forward, with_tower(model, without="lm_head"))


@case("llava")
def llava(name: str) -> None:
    keys = config_of(name)
    vision = configured(
        transformers.CLIPVisionConfig, keys["vision_config"], hidden_act="quick_gelu", layer_norm_eps=1e-5
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=llama_keys(keys | {"model_type": "llama"}), image_token_index=0
    )
    model = transformers.LlavaForConditionalGeneration(config)
    # candle loads LLaVA-NeXT's separator even where it does not use it.
    model.image_newline = torch.nn.Parameter(torch.zeros(8))

    def forward(at: int) -> torch.Tensor:
        return model(after_places(4, at), features([1, 3, 8, 8], at)).logits[:, -1]

    record(name, model, forward, with_tower(model))


@case("pixtral")
def pixtral(name: str) -> None:
    keys = config_of(name)
    config = transformers.LlavaConfig(
        vision_config=configured(transformers.PixtralVisionConfig, keys["vision_config"]),
        text_config=transformers.MistralConfig(**decoder_keys(transformers.MistralConfig, keys["text_config"])),
        image_token_index=0,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    config.vision_config.rope_parameters["rope_theta"] = float(keys["rope_theta"])
    model = transformers.LlavaForConditionalGeneration(config)

    def forward(at: int) -> torch.Tensor:
        image, sizes = features([1, 3, 8, 8], at), torch.tensor([[8, 8]])
        return model(after_places(4, at), image, image_sizes=sizes).logits[:, -1:]

    record(name, model, forward, as_saved(model))


if __name__ == "__main__":
    for wanted in sys.argv[1:] or CASES:
        CASES[wanted](wanted)
