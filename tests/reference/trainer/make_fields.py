"""Write fields.json: each field and default of TrainingArguments, SFTConfig, ModelConfig and ScriptArguments.

    python tests/reference/trainer/make_fields.py        (needs transformers and trl)

It reads the classes' source, so none of TRL's own dependencies is needed.
"""

import ast
import importlib.util
import json
from pathlib import Path
from typing import Any

CLASSES = [
    ("transformers", "training_args.py", "TrainingArguments"),
    ("trl", "trainer/base_config.py", "_BaseConfig"),
    ("trl", "trainer/sft_config.py", "SFTConfig"),
    ("trl", "trainer/model_config.py", "ModelConfig"),
    ("trl", "scripts/utils.py", "ScriptArguments"),
]


def default(value: ast.expr | None) -> Any:
    if isinstance(value, ast.Call):
        value = next((own.value for own in value.keywords if own.arg == "default"), None)
    try:
        return ast.literal_eval(value) if value else None
    except ValueError:  # A name, such as the optimizer's, which depends on PyTorch's version.
        return None


def main() -> None:
    fields = {}
    for package, file, name in CLASSES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin, f"{package} is not installed"
        module = ast.parse((Path(spec.origin).parent / file).read_text())
        (found,) = [own for own in module.body if isinstance(own, ast.ClassDef) and own.name == name]
        for own in found.body:
            if isinstance(own, ast.AnnAssign) and isinstance(own.target, ast.Name):
                fields[own.target.id] = default(own.value)
    Path(__file__).with_name("fields.json").write_text(json.dumps(fields, indent=0) + "\n")


if __name__ == "__main__":
    main()
