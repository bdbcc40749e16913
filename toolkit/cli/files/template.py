"""`--template`: the text around each prompt."""

import re
from collections.abc import Mapping

MAX_CHARACTERS = 2**28
_FIELD = re.compile(r"\{\{([^{}]+)\}\}|\{([^{}]+)\}")
_LIKE_A_NAME = re.compile(r"""\s*[^\W\d][^"':,;=\n]*""")  # and not like JSON, code or a regular expression's count


class Template:
    """`{text}` stands for the prompt, `{name}` for another column's cell, and `{{name}}` for `{name}` itself.

    Braces around anything that is not like a name stay as they are.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._names = [found[2].strip().casefold() for found in _FIELD.finditer(text) if found[2]]
        if "text" not in self._names:
            raise ValueError("--template needs {text} where the prompt goes")

    def around(self, prompt: str, cells: Mapping[str, str | None]) -> str:
        """A cell that a short row lacks is None, and counts as empty."""
        values = {name.casefold(): cell or "" for name, cell in cells.items()} | {"text": prompt}
        if sum(len(values.get(name, "")) for name in self._names) > MAX_CHARACTERS:
            raise ValueError(f"with the template, the prompt is over the limit of {MAX_CHARACTERS:,} characters")

        def filled(found: re.Match[str]) -> str:
            escaped, name = found.groups()
            if name is None:
                return f"{{{escaped}}}" if _LIKE_A_NAME.fullmatch(escaped) else found[0]
            if name.strip().casefold() in values:
                return values[name.strip().casefold()]
            if _LIKE_A_NAME.fullmatch(name):
                known = ", ".join(f"{{{each[:40]}}}" for each in list(values)[-20:])
                raise ValueError(
                    f"--template has {found[0]}, but there is only {known}; to keep those braces, write {{{found[0]}}}"
                )
            return found[0]

        return _FIELD.sub(filled, self._text)
