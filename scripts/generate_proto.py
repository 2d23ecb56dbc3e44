"""Regenerates the Python code for proto/tac_filter.proto, by default in place."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def generate(folder: Path) -> None:
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}"]
    outputs = [f"--python_out={folder}", f"--pyi_out={folder}"]
    subprocess.run([*protoc, *outputs, "tac_filter.proto"], check=True)


if __name__ == "__main__":
    generate(ROOT / "tac_opt" / "formulation" / "constraints")
