"""The Markdown pages, as the parts that the tests check."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

from tests.data import REPOSITORY

NAMES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(f"docs/{path.name}" for path in (REPOSITORY / "docs").glob("*.md")),
]


@dataclass(frozen=True)
class Page:
    path: Path
    text: str

    @classmethod
    def named(cls, name):
        return cls(REPOSITORY / name, (REPOSITORY / name).read_text(encoding="utf-8"))

    def section(self, heading):
        """The text under a second-level heading."""
        return Page(self.path, self.text.split(f"\n## {heading}\n")[1].split("\n## ")[0])

    def before(self, heading):
        text, _ = self.text.split(f"\n## {heading}\n")
        return Page(self.path, text)

    @cached_property
    def _tokens(self):
        blocks = MarkdownIt().enable("table").parse(self.text)
        return [token for block in blocks for token in (block, *(block.children or ()))]

    @property
    def anchors(self):
        """As GitHub makes them from the headings."""
        pairs = zip(self._tokens, self._tokens[1:])
        headings = [text.content for token, text in pairs if token.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    @property
    def links(self):
        found = [token.attrGet("href") or token.attrGet("src") for token in self._tokens]
        html = " ".join(token.content for token in self._tokens if token.type.startswith("html"))
        return [*filter(None, found), *re.findall(r'(?:src|href)="([^"]+)"', html)]

    @property
    def spans(self):
        """The code within sentences."""
        return [token.content for token in self._tokens if token.type == "code_inline"]

    @property
    def blocks(self):
        """Each fenced block's language and text."""
        return [(token.info, token.content) for token in self._tokens if token.type == "fence"]

    @property
    def shell(self):
        """The lines of the shell blocks, with continued lines joined, and then the spans."""
        scripts = [text.replace("\\\n", " ") for language, text in self.blocks if language == "sh"]
        return [line for script in scripts for line in script.splitlines()] + self.spans
