"""Check each tuned family against transformers and peft: `python tests/check_families.py BINARY [NAME...]`.

The models are the reference cases, and tiny random ones for the families and heads that have no case. Each takes two
steps, whole and with LoRA. The first loss and gradient norm must be transformers', and transformers or peft must load
the output and find its evaluation loss.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

Json = dict[str, Any]

CASES = Path(__file__).parent / "reference" / "cases"
TOLERANCE, NORM_TOLERANCE, ROWS = 1e-5, 5e-5, 4
STACKED = "gate_up_proj,down_proj"
ON_EXPERTS = {"gpt_oss": STACKED, "gemma4_moe": "experts.gate_up_proj,experts.down_proj", "qwen3_5_moe_text": STACKED}

SIZES: Json = dict(vocab_size=131, hidden_size=32, intermediate_size=47, num_hidden_layers=2, num_attention_heads=4)
DECODER: Json = SIZES | dict(num_key_value_heads=2, head_dim=8, pad_token_id=0, bos_token_id=2, eos_token_id=1)
VISION: Json = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=8,
                    patch_size=4)
MINISTRAL: Json = DECODER | dict(model_type="ministral3", max_position_embeddings=64, rope_parameters=dict(
    rope_type="yarn", rope_theta=500.0, factor=8.0, original_max_position_embeddings=8, mscale=1.0, mscale_all_dim=1.0,
    llama_4_scaling_beta=0.5))
GEMMA: Json = DECODER | dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"])
ENCODERS: dict[str, Json] = {
    "Roberta": SIZES,
    "XLMRoberta": SIZES,
    "DistilBert": dict(vocab_size=131, dim=32, hidden_dim=47, n_layers=2, n_heads=4),
    "ModernBert": SIZES | dict(local_attention=6, pad_token_id=0, bos_token_id=2, eos_token_id=1, cls_token_id=2,
                               sep_token_id=1),
}
HEADS = dict(MaskedLM="bert_pretraining", SequenceClassification="bert_classify", TokenClassification="bert_tokens")
# Each class with its configuration, and the case whose rows it takes.
WITHOUT_A_CASE: dict[str, tuple[Json, str]] = {
    "Ministral3ForCausalLM": (MINISTRAL, "llama"),
    "Mistral3ForConditionalGeneration": (
        dict(text_config=MINISTRAL, vision_config=VISION | dict(head_dim=8), image_token_index=0), "llama"),
    "Gemma3ForConditionalGeneration": (dict(text_config=GEMMA, vision_config=VISION, mm_tokens_per_image=4), "llama"),
} | {
    f"{family}For{head}": (sizes | dict(num_labels=4), rows)
    for family, sizes in ENCODERS.items() for head, rows in HEADS.items()
}


def make(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**WITHOUT_A_CASE[name][0]))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)


def load(folder: Path) -> Any:
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, problems = kind.from_pretrained(folder, output_loading_info=True, attn_implementation="eager",
                                           experts_implementation="eager")
    if any(problems.values()):
        sys.exit(f"{folder} does not load cleanly: {problems}")
    model.config.use_cache = False
    return model.eval()


def loss_of(model: Any, rows: list[Json]) -> torch.Tensor:
    """The mean over all targets, a row at a time."""
    total, count = torch.zeros(()), 0
    for row in rows:
        labels = torch.tensor([row.get("labels", row.get("label"))])
        inputs = {key: torch.tensor([row[key]]) for key in ("input_ids", "token_type_ids") if key in row}
        is_shifted = model.can_generate() and not model.config.is_encoder_decoder
        if targets := int(((labels[:, 1:] if is_shifted else labels) != -100).sum()):
            total, count = total + targets * model(**inputs, labels=labels).loss, count + targets
    return total / count


def train(binary: str, model: Path, data: Path, output: Path, flags: str) -> list[Json]:
    files = ["--model", model, "--data", data, "--eval-data", data, "--output-dir", output]
    flags += f" --device cpu --max-steps 2 --learning-rate 3e-3 --dropout 0 --per-device-train-batch-size {ROWS}"
    done = subprocess.run([binary, "train", *map(str, files), *flags.split()], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{model} {flags}: {done.stderr}")
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def agrees(binary: str, name: str, scratch: Path) -> bool:
    source, case = (scratch / "source", WITHOUT_A_CASE[name][1]) if name in WITHOUT_A_CASE else (CASES / name, name)
    rows = [json.loads(line) for line in (CASES / case / "train.jsonl").read_text().splitlines()[:ROWS]]
    if name in WITHOUT_A_CASE:
        make(name, source)
        rows = [{key: row[key] for key in ("input_ids", "labels", "label") if key in row} for row in rows]
    data = scratch / "rows.jsonl"
    data.write_text("\n".join(map(json.dumps, rows)))

    model, (first, last) = load(source), train(binary, source, data, scratch / "whole", "")
    loss = loss_of(model, rows)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    checks = [("loss", first["loss"], loss, TOLERANCE), ("norm", first["grad_norm"], norm, NORM_TOLERANCE),
              ("output", last["eval_loss"], loss_of(load(scratch / "whole"), rows), TOLERANCE)]
    for targets in ["default", "dora", "all-linear", *filter(None, [ON_EXPERTS.get(name)])]:
        flags = "--lora-r 2 " + {"default": "", "dora": "--use-dora"}.get(targets, f"--lora-target-modules {targets}")
        ours = train(binary, source, data, scratch / targets, flags)[-1]["eval_loss"]
        adapted = peft.PeftModel.from_pretrained(load(source), scratch / targets)
        checks.append((f"LoRA on {targets}", ours, loss_of(adapted, rows), TOLERANCE))
    wrong = [f"{what} {ours:.7f}, not {theirs.item():.7f}" for what, ours, theirs, tolerance in checks
             if not abs(ours / theirs.item() - 1) <= tolerance]
    print(f"{name}: {'; '.join(wrong) or 'agrees'}", flush=True)
    return not wrong


def main() -> None:
    binary, *names = sys.argv[1:]
    transformers.logging.disable_progress_bar()
    # Pre-training's loss is no mean over one kind of target.
    cases = sorted({case.name for case in CASES.iterdir() if not (case / "adapter").exists()} - {"bert_pretraining"})
    results = []
    for name in names or [*cases, *WITHOUT_A_CASE]:
        with tempfile.TemporaryDirectory() as scratch:
            results.append(agrees(binary, name, Path(scratch)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
