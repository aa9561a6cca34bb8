"""docs/operators.md says what the operator table does."""

import re
import runpy
from pathlib import Path

import onnx

SCRIPT = runpy.run_path(Path(__file__).parent.parent / "docs" / "list_operators.py")


def test_the_table_is_current():
    assert SCRIPT["PAGE"].read_text() == SCRIPT["page"](), "run python docs/list_operators.py"


def test_every_onnx_operator_is_supported_or_listed():
    listed = re.findall(r"\w+", SCRIPT["PAGE"].read_text().split("## Not supported\n\n")[1].split(".")[0])
    schemas = onnx.defs.get_all_schemas_with_history()
    names = {schema.name for schema in schemas if not schema.domain and schema.since_version <= 28}
    assert sorted(names - SCRIPT["rows"]().keys()) == listed
    assert len(names) - len(listed) >= 190
