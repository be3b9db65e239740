"""Run every command of docs/recipes.md as it is written, in an empty folder and with a build of its own.

    python tests/check_recipes.py GIT_URL [--upload]

It downloads models and a dataset. The recipe that uploads makes a private repository, so it runs only if asked for.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository")
    parser.add_argument("--upload", action="store_true")
    given = parser.parse_args()
    page = (Path(__file__).parent.parent / "docs" / "recipes.md").read_text()
    with tempfile.TemporaryDirectory() as folder:
        own = {
            "REPOSITORY": given.repository,
            "CARGO_INSTALL_ROOT": folder,
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
        }
        for section in page.split("\n## ")[1:]:
            title, started = section.splitlines()[0], time.monotonic()
            if "candle-zero push" in section and not given.upload:
                print(f"== {title}: skipped", flush=True)
                continue
            for commands in re.findall(r"```sh\n(.*?)```", section, re.DOTALL):
                subprocess.run(
                    ["bash", "-eo", "pipefail", "-c", commands], cwd=folder, env=os.environ | own, check=True
                )
            print(f"== {title}: {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
