"""Export a model as GGUF, and fail unless llama.cpp gives candle-zero's greedy answers from the f16 file.

    python tests/check_gguf.py MODEL [--binary target/release/candle-zero]      (needs llama-completion on the PATH)

The answers of the quantized files are printed beside them: those may differ.
"""

import argparse
import subprocess
import sys
import tempfile

PROMPTS = ["What is the capital of France?", "Name 3 colours, then add 12 and 305.", "Übersetze: «good night» 🌙"]
TOKENS = "24"


def output(*words: str) -> str:
    return subprocess.run(words, check=True, capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--binary", default="target/release/candle-zero")
    given = parser.parse_args()
    ours = [given.binary, "generate", "--model", given.model, "--max-new-tokens", TOKENS, "--prompt"]
    expected = [output(*ours, prompt).strip() for prompt in PROMPTS]
    for flag, kind in [("--dtype", "f16"), ("--dtype", "bf16"), ("--quantize", "q8_0"), ("--quantize", "q4_k_m")]:
        with tempfile.TemporaryDirectory() as folder:
            output(given.binary, "export", given.model, "--format", "gguf", flag, kind, "--output-dir", folder)
            theirs = ["llama-completion", "-m", f"{folder}/model-{kind}.gguf", "-n", TOKENS, "-c", "256", "--temp", "0"]
            theirs += ["--jinja", "--single-turn", "--no-display-prompt", "-p"]
            answers = [output(*theirs, prompt).replace("[end of text]", "").strip() for prompt in PROMPTS]
        print(kind, sum(own == other for own, other in zip(answers, expected)), "of", len(PROMPTS), "equal:", answers)
        if kind == "f16" and answers != expected:
            sys.exit(f"expected {expected}")


if __name__ == "__main__":
    main()
