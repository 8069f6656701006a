"""Writes the table of operators in onnx.md, from the importer: `python docs/make_operators.py`."""

import re
from pathlib import Path

from tilestep.onnx.operators import EXPANDED, FAMILIES, contrib, operators_in

PAGE = Path(__file__).with_name("onnx.md")


def page() -> str:
    families = {title: operators_in(module) for title, module in FAMILIES.items()}
    families |= {"By ONNX's definitions": EXPANDED, "ONNX Runtime's own": operators_in(contrib)}
    rows = [f"| {title} | {', '.join(sorted(names))} |" for title, names in families.items()]
    table = "\n".join(["", "| Family | Operators |", "|---|---|", *rows, "", ""])
    return re.sub(r"(?s)(?<=<!-- operators -->\n).*(?=<!-- end -->)", table, PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
