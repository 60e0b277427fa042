"""Runs clang-tidy on each translation unit of a build that holds code of this project."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("cli", "examples", "include", "python", "src", "tests", "tools")


def sources_of(unit: Path) -> list[Path]:
    """A unity file stands for the sources that it includes."""
    if unit.parent.name != "Unity":
        return [unit]
    return [Path(line.split('"')[1]) for line in unit.read_text().splitlines() if line.startswith("#include")]


def own_bytes(unit: Path) -> int:
    own = [path for path in sources_of(unit) if any(path.is_relative_to(ROOT / name) for name in FOLDERS)]
    return sum(path.stat().st_size for path in own)


def passes(build: Path, unit: Path) -> bool:
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", f"-p={build}", str(unit)]
    command.append("--extra-arg=-Qunused-arguments")  # The build may have options that only GCC knows.
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        print(run.stdout, run.stderr, flush=True)
    return run.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()

    commands = json.loads((options.build / "compile_commands.json").read_text())
    units = sorted(
        filter(own_bytes, {Path(entry["file"]) for entry in commands}), key=own_bytes, reverse=True
    )
    with ThreadPoolExecutor(options.jobs) as pool:
        verdicts = list(pool.map(lambda unit: passes(options.build, unit), units))
    print(f"clang-tidy: {sum(verdicts)} of {len(units)} translation units are clean")
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
