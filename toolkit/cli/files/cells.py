"""A value of any format as JSON can hold it, and as text."""

import json
from base64 import b64encode
from datetime import date, datetime, time
from typing import Any


def plain(value: Any) -> Any:
    """Dates are in ISO 8601, bytes in base64, and all else that JSON lacks, such as a decimal, is its text."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, bytes):
        return b64encode(value).decode()
    if isinstance(value, datetime) and value.tzinfo is None and value.time() == time():
        return value.date().isoformat()  # a spreadsheet keeps a date as its midnight
    return value.isoformat() if isinstance(value, date | time) else str(value)


def text_of(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())
