"""Renders chat templates with Jinja2 and with vkinfer, with and without tools and thinking. Exits with 1 if any differ.

Usage: compare_templates.py TEMPLATE.jinja ...
Run it from the repository's root.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import templates

TEST = "cargo test -q --release --workspace --test against_oracles templates_render".split()

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    cases = templates.cases({path.name: path.read_text() for path in map(Path, sys.argv[1:])})
    for case in cases["cases"]:
        print(f"{case['name']}: Jinja2 refuses {case['expected'].count(None)} of {len(case['expected'])}", flush=True)
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(cases, file)
        file.flush()
        sys.exit(subprocess.run(TEST, env=os.environ | {"VKINFER_TEMPLATE_CASES": file.name}).returncode != 0)
