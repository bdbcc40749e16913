"""Which differences from a release would break a user's code. Additions do not."""

import math


def breaks(released, today):
    """A line for each fact in one `surface.describe()` that a later one does not keep."""
    found = [f"{name} is gone" for name in released if name not in today]
    for name in released.keys() & today.keys():
        for fact, old in released[name].items():
            if fact not in today[name]:
                found.append(f"{name}: {fact} was {old!r}, and is gone")
            elif not _KEEPS.get(fact, _is_same)(old, new := today[name][fact]):
                found.append(f"{name}: {fact} was {old!r}, and is {new!r}")
    return sorted(found)


def _is_same(old, new):
    return repr(old) == repr(new)  # since 0 == False


def _begins_with(old, new):
    return new[: len(old)] == old


def _takes_the_same_calls(old, new):
    (old_places, old_rest), (new_places, new_rest) = _by_position(old), _by_position(new)
    added = {*new_places, *new_rest} - {*old_places, *old_rest}
    has_var_args = any(text.startswith("*") and not text.startswith("**") for text in old_rest)
    return (
        (new_places == old_places if has_var_args else _begins_with(old_places, new_places))
        and old_rest <= new_rest
        and all("=" in text or text.startswith("*") for text in added)
    )


def _by_position(parameters):
    """Those whose order matters, and the others."""
    end = next((index for index, text in enumerate(parameters) if text.startswith("*")), len(parameters))
    return parameters[:end], set(parameters[end:]) - {"*"}


def _is_no_narrower(old, new):
    def limits(low, high):
        return -math.inf if low is None else low, math.inf if high is None else high

    (old_low, old_high), (new_low, new_high) = limits(*old), limits(*new)
    return new_low <= old_low and new_high >= old_high


_KEEPS = {
    "parameters": _takes_the_same_calls,
    "fields": _begins_with,
    "arguments": _begins_with,
    "bases": lambda old, new: set(old) <= set(new),
    "required": lambda old, new: set(new) <= set(old),
    "range": _is_no_narrower,
}


def lost_fields(stored, today, path="$"):
    """The places in a JSON value that a later one lacks, or gives another type."""
    if type(today) is not type(stored):
        return [f"{path} was {type(stored).__name__}, and is {type(today).__name__}"]
    if isinstance(stored, dict):
        gone = [f"{path}.{key} is gone" for key in stored if key not in today]
        kept = [key for key in stored if key in today]
        return gone + [line for key in kept for line in lost_fields(stored[key], today[key], f"{path}.{key}")]
    if isinstance(stored, list) and stored:
        return lost_fields(stored[0], today[0], f"{path}[0]") if today else [f"{path} is empty"]
    return []
