"""Hatchling runs this as it builds a wheel, in which `from model ...` becomes `from capstan._recipe.model ...`."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PLAIN_IMPORT = re.compile(r"^( *from )((?:callbacks|data|losses|model)(?:\.\w+)* import )", re.MULTILINE)


class PrivateImports(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.copies = tempfile.TemporaryDirectory()
        if version == "editable":
            return
        places = {file.path: file.distribution_path for file in self.build_config.builder.recurse_included_files()}
        places[str(Path(self.root, "train.py"))] = "capstan/_recipe/train.py"
        for number, (path, place) in enumerate(places.items()):
            if path.endswith(".py"):
                copy, source = Path(self.copies.name, f"{number}.py"), Path(path).read_text("utf-8")
                copy.write_text(PLAIN_IMPORT.sub(r"\1capstan._recipe.\2", source), "utf-8")
                build_data["force_include"][str(copy)] = place

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.copies.cleanup()
