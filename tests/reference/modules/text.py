"""Record PyTorch's results for the cases of tests/modules/text.rs that transformers also has.

`python text.py` writes all the records, and `python text.py bert phi` some of them.
"""

import dataclasses
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from record import Tensors, config_of, features, ids, record

MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 1, 0]])
TYPES = torch.tensor([[0, 0, 1, 1, 1], [0, 1, 1, 0, 1]])

Convert = Callable[[Tensors], Tensors]


def batch(sample: int) -> torch.Tensor:
    return torch.cat([ids(sample), ids(sample + 1)])


def rope(theta: float, **more: Any) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": float(theta)} | more


def build(name: str, architecture: str, **own: Any) -> Any:
    """A model with those of the case's keys that its configuration declares, and `own`."""
    kind = getattr(transformers, architecture)
    keys = config_of(name)
    keys.setdefault("rope_parameters", rope(keys["rope_theta"]))
    declared = {field.name for field in dataclasses.fields(kind.config_class)}
    known = {key: float(value) if "dropout" in key else value for key, value in keys.items() if key in declared}
    return kind(kind.config_class(**known | own, attn_implementation="eager", experts_implementation="eager"))


# From transformers' tensors to the module's.


def chain(*steps: Convert) -> Convert:
    def convert(tensors: Tensors) -> Tensors:
        for step in steps:
            tensors = step(tensors)
        return tensors

    return convert


def rename(patterns: dict[str, str]) -> Convert:
    def name(key: str) -> str:
        for pattern, replacement in patterns.items():
            key = re.sub(pattern, replacement, key)
        return key

    return lambda tensors: {name(key): own for key, own in tensors.items()}


def drop(pattern: str) -> Convert:
    return lambda tensors: {key: own for key, own in tensors.items() if not re.search(pattern, key)}


def join(parts: list[str], whole: str) -> Convert:
    def convert(tensors: Tensors) -> Tensors:
        tensors = dict(tensors)
        for key in [key for key in tensors if parts[0] in key]:
            tensors[key.replace(parts[0], whole)] = torch.cat([tensors.pop(key.replace(parts[0], p)) for p in parts])
        return tensors

    return convert


def join_qkv(whole: str) -> Convert:
    return join(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], whole)


def split_experts(gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Convert:
    """transformers stacks the experts, and joins the two matrices that each starts with."""

    def convert(tensors: Tensors) -> Tensors:
        apart = drop(r"\.experts\.")(tensors)
        for key, stack in tensors.items():
            prefix, _, kind = key.partition(".experts.")
            names = {"": [], "gate_up_proj": [gate, up], "down_proj": [down]}[kind]
            for at, part in enumerate(names):
                for expert, own in enumerate(stack.chunk(len(names), dim=1)[at]):
                    apart[f"{prefix}.experts.{expert}.{part}.weight"] = own
        return apart

    return convert


UNCHANGED = chain()


# Decoders.


def record_last(name: str, model: Any, convert: Convert = UNCHANGED) -> None:
    """Most of the modules give the last position's logits only."""
    untied = drop("^lm_head.weight$") if model.config.tie_word_embeddings else UNCHANGED
    record(name, model, lambda at: model(batch(at), use_cache=False).logits[:, -1], chain(untied, convert))


def decoder(architecture: str, name: str, convert: Convert = UNCHANGED, **own: Any) -> None:
    record_last(name, build(name, architecture, **own), convert)


def partly_rotated(architecture: str, name: str, convert: Convert = UNCHANGED, **own: Any) -> None:
    keys = config_of(name)
    parameters = rope(keys["rope_theta"], partial_rotary_factor=keys["partial_rotary_factor"])
    decoder(architecture, name, convert, rope_parameters=parameters, **own)


def chatglm(name: str) -> None:
    keys = config_of(name)
    names = {
        "model.embed_tokens": "transformer.embedding.word_embeddings",
        "model.layers": "transformer.encoder.layers",
        "model.norm": "transformer.encoder.final_layernorm",
        "lm_head": "transformer.output_layer",
        "self_attn.o_proj": "self_attention.dense",
        "gate_up_proj": "dense_h_to_4h",
        "down_proj": "dense_4h_to_h",
    }
    decoder(
        "GlmForCausalLM",
        name,
        chain(join_qkv("self_attention.query_key_value"), rename(names)),
        head_dim=keys["kv_channels"],
        num_key_value_heads=keys["multi_query_group_num"],
        hidden_act="silu",
        rope_parameters=rope(10000 * keys.get("rope_ratio", 1), partial_rotary_factor=0.5),
    )


def deepseek2(name: str) -> None:
    keys = config_of(name)
    scaling = dict(keys.get("rope_scaling", {}))
    parameters = rope(keys["rope_theta"], rope_type=scaling.pop("type", "default"), **scaling)
    decoder("DeepseekV2ForCausalLM", name, split_experts(), rope_parameters=parameters)


def gemma4(name: str) -> None:
    width = config_of(name)["global_head_dim"]
    model = build(name, "Gemma4ForCausalLM", global_head_dim=width, hidden_size_per_layer_input=0)
    for at, layer in enumerate(model.model.layers):
        layer.layer_scalar.fill_(0.6 + 0.7 * at)
    record_last(name, model)


def llama2_c(name: str) -> None:
    model = build(name, "LlamaForCausalLM")

    def pair_neighbours(tensors: Tensors) -> Tensors:
        """llama2.c rotates neighbouring channels together, and transformers the two halves of a head."""
        half = model.config.head_dim // 2
        rotated = {key: own for key, own in tensors.items() if re.search("[qk]_proj", key)}
        return tensors | {
            key: own.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2) for key, own in rotated.items()
        }

    record(name, model, lambda at: model(batch(at)).logits, pair_neighbours)


def mamba(name: str) -> None:
    model = build(name, "MambaForCausalLM")
    convert = chain(drop("lm_head"), rename({"backbone.": "", "embeddings": "embedding"}))
    record(name, model, lambda at: model(batch(at), use_cache=False).logits.transpose(0, 1), convert)


def mamba2(name: str) -> None:
    model = build(name, "Mamba2ForCausalLM", chunk_size=4)
    convert = chain(drop("lm_head"), rename({"backbone.": ""}))
    record(name, model, lambda at: model(batch(at), use_cache=False).logits, convert)


def mixformer(name: str) -> None:
    head = f"layers.{config_of(name)['n_layer'] + 1}"

    def count_from_one(tensors: Tensors) -> Tensors:
        return {re.sub(r"model.layers.(\d+)", lambda at: f"layers.{int(at[1]) + 1}", k): v for k, v in tensors.items()}

    names = {
        "model.embed_tokens": "layers.0.wte",
        "model.final_layernorm": f"{head}.ln",
        "lm_head": f"{head}.linear",
        "input_layernorm": "ln",
        "self_attn.dense": "mixer.out_proj",
    }
    partly_rotated("PhiForCausalLM", name, chain(count_from_one, join_qkv("mixer.Wqkv"), rename(names)))


def mixtral(name: str) -> None:
    decoder("MixtralForCausalLM", name, chain(split_experts("w1", "w3", "w2"), rename({"mlp": "block_sparse_moe"})))


def blip_text(name: str) -> None:
    model = build(name, "BlipTextLMHeadModel")
    # Untied, the head's bias is the decoder's.
    convert = chain(drop(r"predictions\.bias"), rename({"decoder.bias": "bias"}))
    record(name, model, lambda at: model(batch(at), encoder_hidden_states=features([2, 3, 6], at)).logits, convert)


def marian(name: str) -> None:
    model = build(name, "MarianMTModel")
    model.final_logits_bias.copy_(features([1, model.config.vocab_size], 0))
    # The sinusoids are frozen parameters, which would be given random values.
    for half in model.model.encoder, model.model.decoder:
        table = half.embed_positions.weight.data
        del half.embed_positions.weight
        half.embed_positions.register_buffer("weight", table, persistent=False)
    convert = drop("lm_head|embed_tokens")
    record(name, model, lambda at: model(batch(at), decoder_input_ids=batch(at + 1)).logits, convert)


# Encoders.


def record_encoder(name: str, model: Any, convert: Convert = UNCHANGED, **inputs: torch.Tensor) -> None:
    record(name, model, lambda at: model(batch(at), attention_mask=MASK, **inputs)[0], convert)


def bert(name: str) -> None:
    record_encoder(name, build(name, "BertModel"), drop("pooler"), token_type_ids=TYPES)


def debertav2(architecture: str, name: str) -> None:
    undeclared = "position_buckets", "share_att_key", "norm_rel_ebd", "conv_kernel_size", "conv_groups", "conv_act"
    own = {key: value for key, value in config_of(name).items() if key in undeclared}
    record_encoder(name, build(name, architecture, **own), token_type_ids=TYPES)


def distilbert(name: str) -> None:
    record_encoder(name, build(name, "DistilBertForMaskedLM"), drop("vocab_projector.weight"))


def modernbert(name: str) -> None:
    keys = config_of(name)
    own = {key: keys[key] for key in ("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta")}
    model = build(name, "ModernBertForMaskedLM", norm_eps=keys["layer_norm_eps"], rope_parameters=None, **own)
    record_encoder(name, model, drop("decoder.weight"))


def nomic_bert(name: str) -> None:
    names = {
        "^layers": "encoder.layers",
        "embeddings.LayerNorm": "emb_ln",
        "self_attn.o_proj": "attn.out_proj",
        "up_proj": "fc11",
        "gate_proj": "fc12",
        "down_proj": "fc2",
        "post_attention_layernorm": "norm1",
        "post_mlp_layernorm": "norm2",
    }
    convert = chain(drop("pooler"), join_qkv("attn.Wqkv"), rename(names))
    record_encoder(name, build(name, "NomicBertModel"), convert, token_type_ids=TYPES)


def xlm_roberta(name: str) -> None:
    convert = chain(drop("decoder.bias"), rename({"lm_head.decoder": "roberta.embeddings.word_embeddings"}))
    record_encoder(name, build(name, "XLMRobertaForMaskedLM"), convert, token_type_ids=TYPES)


def record_stella(name: str, prefix: str, encoder: Any, convert: Convert = UNCHANGED) -> None:
    """Stella is a linear layer over the mean of an encoder's outputs."""
    head = torch.nn.Linear(**config_of(name)["embed_head"])

    def forward(sample: int) -> torch.Tensor:
        hidden = encoder(batch(sample), attention_mask=MASK)[0]
        return head((hidden * MASK[..., None]).sum(1) / MASK.sum(1, keepdim=True))

    record(name, torch.nn.ModuleDict({prefix: encoder, "linear": head}), forward, convert)


def stella_large(name: str) -> None:
    record_stella(name, "model", build(name, "Qwen2Model", is_causal=False))


def stella_small(name: str) -> None:
    keys = config_of(name)
    # Its kind of NTK scaling raises the base, and divides every frequency by one number.
    factor = keys["scaling_factor"]
    parameters = rope(keys["rope_theta"] * factor, rope_type="linear", factor=factor ** (2 / keys["head_dim"]))
    names = {
        "new.layers": "new.encoder.layer",
        "self_attn": "attention",
        "post_attention_layernorm": "attn_ln",
        "post_mlp_layernorm": "mlp_ln",
    }
    joined = chain(join_qkv("attention.qkv_proj"), join(["up_proj", "gate_proj"], "up_gate_proj"))
    convert = chain(drop("pooler"), joined, rename(names))
    record_stella(name, "new", build(name, "GteModel", rope_parameters=parameters), convert)


bigcode = partial(decoder, "GPTBigCodeForCausalLM")
falcon = partial(decoder, "FalconForCausalLM", rope_parameters=rope(10000))
qwen2_moe = partial(decoder, "Qwen2MoeForCausalLM", convert=split_experts())

CASES: dict[str, Callable[[str], None]] = {
    "bert": bert,
    "bigcode": bigcode,
    "bigcode.heads": bigcode,
    "blip_text": blip_text,
    "chatglm": chatglm,
    "codegeex4_9b": chatglm,
    "debertav2": partial(debertav2, "DebertaV2Model"),
    "debertav2.tokens": partial(debertav2, "DebertaV2ForTokenClassification"),
    "deepseek2": deepseek2,
    "deepseek2.groups": deepseek2,
    "distilbert": distilbert,
    "falcon": falcon,
    "falcon.heads": falcon,
    "gemma": partial(decoder, "GemmaForCausalLM"),
    "gemma4": gemma4,
    "gemma4.fused": gemma4,
    "glm4": chatglm,
    "glm4_new": partial(partly_rotated, "Glm4ForCausalLM"),
    "granite": partial(decoder, "GraniteForCausalLM"),
    "granitemoehybrid": partial(decoder, "GraniteMoeHybridForCausalLM", mamba_n_heads=2),
    "helium": partial(decoder, "HeliumForCausalLM"),
    "lfm2": partial(decoder, "Lfm2ForCausalLM"),
    "llama2_c": llama2_c,
    "mamba": mamba,
    "mamba2": mamba2,
    "marian": marian,
    "mixformer": mixformer,
    "mixtral": mixtral,
    "mixtral.fused": mixtral,
    "modernbert": modernbert,
    "mpt": partial(decoder, "MptForCausalLM", convert=rename({"transformer.": ""})),
    "nomic_bert": nomic_bert,
    "olmo": partial(decoder, "OlmoForCausalLM"),
    "olmo2": partial(decoder, "Olmo2ForCausalLM"),
    "phi": partial(partly_rotated, "PhiForCausalLM"),
    "qwen2_moe": qwen2_moe,
    "qwen2_moe.sliding": qwen2_moe,
    "qwen3_moe": partial(decoder, "Qwen3MoeForCausalLM", convert=split_experts()),
    "recurrent_gemma": partial(partly_rotated, "RecurrentGemmaForCausalLM", convert=rename({"^model.": ""})),
    "smol": partial(decoder, "SmolLM3ForCausalLM"),
    "stable_lm": partial(partly_rotated, "StableLmForCausalLM"),
    "starcoder2": partial(decoder, "Starcoder2ForCausalLM"),
    "stella_en_v5": stella_large,
    "stella_en_v5.small": stella_small,
    "xlm_roberta": xlm_roberta,
    "yi": partial(decoder, "LlamaForCausalLM"),
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        CASES[case](case)
