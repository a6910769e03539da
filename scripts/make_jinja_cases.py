#!/usr/bin/env python3
"""Render tests/data/text/jinja_templates.txt with Jinja as transformers sets it up, and write jinja_cases.json.

The output of a template that raises is null. Needs transformers and jinja2.
"""

import json
from pathlib import Path

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

FOLDER = Path(__file__).resolve().parent.parent / "tests/data/text"

VARIABLES = {
    "text": "héllo 玄🌋",
    "numbers": [3, 1, 2, 5],
    "user": {"name": "Ada", "tags": ["x", "y"], "age": 36},
    "people": [
        {"name": "Ada", "age": 36, "home": {"city": "London"}, "title": "Countess"},
        {"name": "Nils", "age": 26, "home": {"city": "Froland"}},
    ],
}


def render(source: str) -> str | None:
    try:
        return str(_compile_jinja_template(source).render(**VARIABLES))
    except (TemplateError, SyntaxError, TypeError, ValueError, ArithmeticError, LookupError):
        return None


def main() -> None:
    lines = (FOLDER / "jinja_templates.txt").read_text(encoding="utf-8").splitlines()
    sources = [line.replace("¶", "\n").replace("␍", "\r") for line in lines if line and not line.startswith("#")]
    cases = ",\n".join(json.dumps([source, render(source)], ensure_ascii=False) for source in sources)
    text = f'{{"variables": {json.dumps(VARIABLES, ensure_ascii=False)},\n"cases": [\n{cases}\n]}}\n'
    (FOLDER / "jinja_cases.json").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
