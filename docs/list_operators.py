"""Writes the table at the end of operators.md from the operator rows in src/ops. It needs a C preprocessor."""

import re
import subprocess
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "operators.md"
HEADER = "| operator | from set | inputs | attributes | source |\n|---|---|---|---|---|\n"
TEXT = r'((?:"[^"]*"\s*)+)'
ROW = re.compile(rf'\{{\s*"([\w.:]+)",\s*(\d+),\s*{TEXT},[^,]+,\s*{TEXT},')


def words(literals: str) -> list[str]:
    return "".join(re.findall(r'"([^"]*)"', literals)).split()


def rows() -> dict[str, list[str]]:
    """Each operator's lines of the table."""
    found = defaultdict(list)
    for path in sorted(ROOT.glob("src/ops/*.c")):
        source = subprocess.check_output(["cc", "-E", "-P", "-Iinclude", "-Isrc", str(path)], cwd=ROOT, text=True)
        for name, since, inputs, attributes in ROW.findall(source.partition(f"bn_{path.stem}_operators[] =")[2]):
            cells = [[word.partition(":")[0] for word in words(inputs)], words(attributes)]
            listed = " | ".join(f"`{' '.join(cell)}`" if cell else "" for cell in cells)
            found[name].append(f"| {name} | {since} | {listed} | {path.name} |\n")
    return found


def page() -> str:
    found = rows()
    names = sorted(found, key=lambda name: ("::" in name, name.lower()))
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(line for name in names for line in found[name])


if __name__ == "__main__":
    PAGE.write_text(page())
