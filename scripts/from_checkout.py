"""Runs `attn-registry` from this checkout, with nothing installed, built or downloaded.

Plugins are found through a distribution's entry points, so it writes those of pyproject.toml into a temporary folder.
"""

import configparser
import importlib.util
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
#: What `report` imports, and the name that pip knows it by.
NEEDED = {name: name for name in ("torch", "numpy", "pluggy", "cloudpickle", "packaging", "platformdirs", "rich")}
NEEDED["yaml"] = "PyYAML"


def main() -> int:
    if missing := [package for module, package in NEEDED.items() if not importlib.util.find_spec(module)]:
        print(
            f"{sys.executable} lacks {', '.join(missing)}. Without a network, run `pip install --target DIR "
            f"{' '.join(missing)}` on a machine like this one, copy DIR here, and put it on PYTHONPATH.",
            file=sys.stderr,
        )
        return 2
    sys.path[:0] = [str(ROOT / "registry"), str(ROOT / "backends")]
    from attn_registry import __version__
    from attn_registry._cli.main import command

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    entry_points = configparser.ConfigParser()
    entry_points.read_dict(project["entry-points"])
    with tempfile.TemporaryDirectory() as folder:
        metadata = Path(folder, f"attn_registry-{__version__}.dist-info")
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {__version__}\n")
        with (metadata / "entry_points.txt").open("w") as file:
            entry_points.write(file)
        sys.path.insert(0, folder)
        return command()


if __name__ == "__main__":
    sys.exit(main())
