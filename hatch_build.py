"""Build hooks: the dependencies come from requirements.txt, and a wheel carries the assets and the kernels."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.tags import platform_tags

BUNDLED = "quantui/_bundled"


class RequirementsHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        lines = Path(self.root, "requirements.txt").read_text(encoding="utf-8").splitlines()
        metadata["dependencies"] = [entry for line in lines if (entry := line.partition("#")[0].strip())]


class BundleHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":  # a checkout finds both folders beside the package, and builds on first use
            return
        root, included = Path(self.root), build_data["force_include"]
        for entry in [*(root / "assets").iterdir(), root / "kernels"]:
            if entry.name != "screenshots":
                included[str(entry)] = f"{BUNDLED}/{entry.relative_to(root).as_posix()}"

        recipe = runpy.run_path(str(root / "quantui/backends/build.py"))
        library = Path(self._scratch.name, recipe["library_name"]())
        try:
            recipe["build_library"](root / "kernels", library)
        except recipe["BuildError"] as error:
            self.app.display_warning(f"Building without the native kernels. {error}")
            return
        included[str(library)] = f"{BUNDLED}/kernels/{library.name}"
        # The library links to no Python. It was not built to the manylinux rules, so it does not claim them.
        platform = next(tag for tag in platform_tags() if not tag.startswith(("manylinux", "musllinux")))
        build_data.update(tag=f"py3-none-{platform}", pure_python=False)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
