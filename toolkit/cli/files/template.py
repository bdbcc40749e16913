"""`--template`: the text around each prompt."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .cells import is_blank, text_of

MAX_CHARACTERS = 2**28
_FIELD = re.compile(r"\{\{([^{}]+)\}\}|\{([^{}]+)\}")
_LIKE_A_NAME = re.compile(r"""\s*[^\W\d][^"':,;=\n]*""")  # and not like JSON, code or a regular expression's count


class Template:
    """`{text}` stands for the prompt, `{name}` for a column's cell, and `{{name}}` for `{name}` itself.

    Braces around anything that is not like a name stay as they are.
    """

    def __init__(self, text: str, columns: Mapping[str, str] | None = None) -> None:
        self._text, self._columns = text, columns or {}  # each column's name, by its folded name
        self._fields = [found[2].strip().casefold() for found in _FIELD.finditer(text) if found[2]]
        self.names = list(dict.fromkeys(filter(_LIKE_A_NAME.fullmatch, self._fields)))
        self.has_text = "text" in self.names
        if not self.names:
            raise ValueError("--template needs {text} where the prompt goes, or a column's {name}")

    def over(self, columns: Sequence[str]) -> "Template":
        """For rows with these columns. A name that is none of them is refused."""
        known = {name.strip().casefold(): name for name in reversed(columns)}
        if unknown := [name for name in self.names if name != "text" and name not in known]:
            listed = ", ".join(f"{{{name[:40]}}}" for name in dict.fromkeys([*columns[:20], "text"]))
            field = f"{{{unknown[0]}}}"
            raise ValueError(
                f"--template has {field}, but there is only {listed}; to keep those braces, write {{{field}}}"
            )
        return Template(self._text, {name: known[name] for name in self._fields if name in known})

    def has_value_in(self, cells: Mapping[str, Any]) -> bool:
        return not all(is_blank(cells.get(column)) for column in self._columns.values())

    def around(self, prompt: str, cells: Mapping[str, Any]) -> str:
        """A cell that the row lacks counts as empty."""
        values = {name: text_of(cells.get(column)) for name, column in self._columns.items()} | {"text": prompt}
        if sum(len(values.get(name, "")) for name in self._fields) > MAX_CHARACTERS:
            raise ValueError(f"with the template, the prompt is over the limit of {MAX_CHARACTERS:,} characters")

        def filled(found: re.Match[str]) -> str:
            escaped, name = found.groups()
            if name is None:
                return f"{{{escaped}}}" if _LIKE_A_NAME.fullmatch(escaped) else found[0]
            return values.get(name.strip().casefold(), found[0])

        return _FIELD.sub(filled, self._text)
