#!/usr/bin/env python3
"""Checks that a program for plain candle needs two changed manifest lines to run on candle-zero, and ten more to train.

The program is built outside the checkout: on candle's own crates, on a git URL of the committed HEAD, and on the output
of `cargo package`. Set CARGO_TARGET_DIR to the folder in which `cargo test --workspace` has run, and candle-core is not
built again.
"""

import difflib
import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import textwrap
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
CRATES = ["candle-zero-kernels", "candle-zero", "candle-zero-layers", "candle-zero-nn", "candle-zero-transformers"]

MANIFEST = """\
[package]
name = "drop-in"
edition = "2024"

[dependencies]
candle-core = "=0.11.1"
candle-nn = "=0.11.1"
candle-transformers = "=0.11.1"
serde_json = "1"
"""

INFERENCE = """\
    let model = Llama::load(weights("llama")?, &config)?;
    run_llama(&model, &config)
"""

TRAINING = """\
candle_zero::Group::threads(3, |group| {
    let mut zero = candle_zero::Engine::new(candle_zero::ZeroConfig::stage3(), group)?;
    let model = zero.load(&candle_zero::Weights::open(&["llama/model.safetensors"])?, |vb| Llama::load(vb, &config))?;
    for _ in 0..20 {
        zero.backward_step(&model.loss_sum(&row(&TOKENS[..5])?, &TOKENS.map(Some)[1..])?, 5)?;
    }
    zero.no_grad(|| run_llama(&model, &config))
}).map(drop)
"""


def cargo(*arguments: str, cwd: Path = ROOT) -> str:
    environment = {**os.environ, "CARGO_TARGET_DIR": str(TARGET)}
    done = subprocess.run(
        ["cargo", *arguments], cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    return done.stdout


def ballast() -> str:
    """A package that is never built. It asks for the same features as the checkout, so that their builds are shared."""
    metadata = json.loads(cargo("metadata", "--format-version=1"))
    packages = {package["id"]: package for package in metadata["packages"]}
    wanted: dict[str, dict[tuple[str, str], set[str]]] = {"dependencies": {}, "build-dependencies": {}}
    for node in (node for node in metadata["resolve"]["nodes"] if node["id"] in metadata["workspace_members"]):
        versions = {packages[used]["name"]: packages[used]["version"] for used in node["dependencies"]}
        for dependency in packages[node["id"]]["dependencies"]:
            name, section = (
                dependency["name"],
                "build-dependencies" if dependency["kind"] == "build" else "dependencies",
            )
            if name in versions and dependency["source"] and dependency["target"] != "cfg(any())":
                features = wanted[section].setdefault((name, versions[name]), set())
                features.update(dependency["features"], ["default"] if dependency["uses_default_features"] else [])
    lines = ["[package]", 'name = "ballast"', 'edition = "2024"', "[lib]", 'path = "lib.rs"']
    for section, dependencies in wanted.items():
        lines.append(f"[{section}]")
        for (name, version), features in dependencies.items():
            default, others = json.dumps("default" in features), json.dumps(sorted(features - {"default"}))
            # The checkout may use two versions of one package.
            alias, package = re.sub(r"\W", "_", f"{name}_{version}"), f'package = "{name}", version = "={version}"'
            lines.append(f"{alias} = {{ {package}, default-features = {default}, features = {others} }}")
    return "\n".join(lines)


def run(folder: Path, manifest: str, source: str, patch: str = "") -> list[list[float]]:
    """Builds the program and returns the rows of numbers that it prints."""
    profiles = re.findall(r"^\[profile\..*?(?=^\[|\Z)", (ROOT / "Cargo.toml").read_text(), re.MULTILINE | re.DOTALL)
    files = {
        "Cargo.toml": '[workspace]\nmembers = ["program", "ballast"]\nresolver = "3"\n' + "".join(profiles) + patch,
        "ballast/Cargo.toml": ballast(),
        "ballast/lib.rs": "",
        "ballast/build.rs": "",
        "program/Cargo.toml": manifest,
        "program/src/main.rs": source,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    shutil.copy(ROOT / "Cargo.lock", folder)
    cargo("build", "--workspace", "--bin", "drop-in", cwd=folder)
    printed = subprocess.check_output(
        [TARGET / "debug/drop-in"], cwd=ROOT / "tests/reference/cases", text=True, timeout=300
    )
    return [json.loads(line) for line in printed.splitlines()]


def changed_lines(before: str, after: str) -> int:
    edits = difflib.SequenceMatcher(None, before.splitlines(), after.splitlines()).get_opcodes()
    return sum(max(end - start, new_end - new_start) for tag, start, end, new_start, new_end in edits if tag != "equal")


def check(what: str, folder: Path, location: str, expected: list[list[float]], patch: str = "") -> None:
    plain, manifest = (HERE / "plain.rs").read_text(), MANIFEST
    for part in ["nn", "transformers"]:
        renamed = f'candle-{part} = {{ package = "candle-zero-{part}", {location} }}'
        manifest = manifest.replace(f'candle-{part} = "=0.11.1"', renamed)
    assert changed_lines(MANIFEST, manifest) == 2
    outputs = run(folder, manifest, plain, patch)
    worst = max(abs(a - b) for rows in zip(outputs, expected, strict=True) for a, b in zip(*rows, strict=True))
    assert worst < 1e-5, f"{what}: an output is off by {worst}"

    with_engine = manifest + f"candle-zero = {{ {location} }}\n"
    training = plain.replace(INFERENCE, textwrap.indent(TRAINING, "    ")).replace(
        "\nconst ", "use candle_transformers::training::CausalLm;\n\nconst "
    )
    more = changed_lines(manifest, with_engine) + changed_lines(plain, training)
    assert more <= 10, f"training takes {more} more lines"
    trained = run(folder, with_engine, training, patch)[2:]
    assert len(trained) == 3 and all(logits == trained[0] for logits in trained), f"{what}: the ranks disagree"
    # The last of the program's tokens is the one that these logits predict.
    before, after = (logits[8] - max(logits[:8] + logits[9:]) for logits in (expected[2], trained[0]))
    assert after > before + 0.1, f"{what}: nothing was learnt"
    print(f"{what}: outputs within {worst:.1e}; {more} more lines train the target's lead: {before:.2f}, {after:.2f}")


def packaged(folder: Path) -> str:
    """Unpacks what `cargo package` makes, and returns the manifest section that stands in for the registry."""
    members = [argument for crate in CRATES for argument in ("--package", crate)]
    cargo("package", "--no-verify", "--allow-dirty", "--target-dir", str(folder), *members)
    patch = "[patch.crates-io]\n"
    for archive in (folder / "package").glob("*.crate"):
        with tarfile.open(archive) as contents:
            contents.extractall(folder / "unpacked")
        patch += f'{archive.stem.rsplit("-", 1)[0]} = {{ path = "{folder / "unpacked" / archive.stem}" }}\n'
    return patch


def main() -> None:
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = run(folder / "plain", MANIFEST, (HERE / "plain.rs").read_text())
        assert len(expected) == 3
        check("git", folder / "git", f'git = "{ROOT.as_uri()}", rev = "{head}"', expected)
        check("package", folder / "package", 'version = "0.1"', expected, packaged(folder / "crates"))


if __name__ == "__main__":
    main()
