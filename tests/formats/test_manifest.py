import json

import pytest

from localmla.checkpoint.manifest import MANIFEST, read_manifest
from localmla.errors import ModelError


@pytest.mark.parametrize("name", ["../x", "a/b", "a\\..\\..\\b", "\\b", ".hidden", "a\0"])
def test_a_checksum_names_only_a_file_beside_the_manifest(name, tmp_path):
    (tmp_path / MANIFEST).write_text(json.dumps({"format_version": 2, "sha256": {name: "0"}}))
    with pytest.raises(ModelError, match="files beside it"):
        read_manifest(tmp_path)
