"""Adds each backend's folder, and the shipped evidence unless POPCORN_SKIP_REPORTS is set, to the wheel."""

import os
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Portions(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        roots = sorted(path.parent for path in root.glob("backends/*/popcorn"))
        if os.environ.get("POPCORN_SKIP_REPORTS", "").strip().lower() in ("", "0", "false", "no", "off"):
            roots.append(root / "reports")
        if version == "editable":
            paths = Path(self.directory, "_popcorn_portions.pth")
            paths.write_text("".join(f"{folder}\n" for folder in roots))
            build_data["force_include_editable"][str(paths)] = paths.name
            return
        for folder in roots:
            for path in (folder / "popcorn").rglob("*"):
                if path.is_file() and "__pycache__" not in path.parts:
                    build_data["force_include"][str(path)] = str(path.relative_to(folder))

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        Path(self.directory, "_popcorn_portions.pth").unlink(missing_ok=True)
