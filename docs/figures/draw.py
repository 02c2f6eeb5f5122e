"""Draws the figures in this folder, by running the tutorials here: `make figures`."""

import os
import re
from pathlib import Path

os.chdir(here := Path(__file__).resolve().parent)
for page in sorted(here.parent.glob("tutorial-*.md")):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    exec("\n".join(blocks), {})
