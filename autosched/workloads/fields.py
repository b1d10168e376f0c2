"""Reads the `key+value_value` fields of a kernel list line."""

import re
from collections.abc import Iterable

from autosched.errors import InputError

_WHOLE_NUMBER = re.compile(r"[0-9]{1,12}")
_MOST_QUOTED = 60


def quote(text: str) -> str:
    """Returns the user's text, short and printable, for a message."""
    if len(text) > _MOST_QUOTED:
        text = text[: _MOST_QUOTED - len("...")] + "..."
    return repr(text)


def join(values: Iterable[object]) -> str:
    return "_".join(str(value) for value in values)


class Fields:
    """Hands out each field once, so that any left over can be reported."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._unread: dict[str, str] = {}
        for text in texts:
            key, plus, value = text.partition("+")
            if not plus:
                raise InputError(f"field {quote(text)} is not of the form key+value, as in ws+1_1")
            if key in self._unread:
                raise InputError(f"field {quote(key)} appears twice; keep one")
            self._unread[key] = value

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    @property
    def unread(self) -> list[str]:
        return list(self._unread)

    def words(self, key: str) -> list[str]:
        """Returns the values of an optional field."""
        return self._unread.pop(key).split("_") if key in self else []

    def numbers(self, key: str, *forms: str, least: int = 1) -> tuple[int, ...]:
        """Returns the numbers of a field that is spelled as one of `forms`, such as `N_C_H_W`."""
        expected = " or ".join(f"{key}+{form}" for form in forms)
        if key not in self:
            raise InputError(f"field {key!r} is missing; add {expected}")
        words = self.words(key)
        shown = quote(f"{key}+{join(words)}")
        lengths = {form.count("_") + 1 for form in forms}
        if len(words) not in lengths or not all(map(_WHOLE_NUMBER.fullmatch, words)):
            raise InputError(f"field {shown} should be {expected}, in whole numbers")
        numbers = tuple(map(int, words))
        if min(numbers) < least:
            raise InputError(f"field {shown} has a zero size; each must be at least {least}")
        return numbers

    def some_numbers(self, key: str, form: str, most: int) -> tuple[int, ...]:
        """Returns the numbers of a field that has from one to `most` of them."""
        count = min(most, self._unread.get(key, "").count("_") + 1)
        return self.numbers(key, join([form] * count))

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        word = join(self.words(key))
        if word not in choices:
            expected = " or ".join(f"{key}+{choice}" for choice in choices)
            raise InputError(f"field {key!r} should be {expected}")
        return word

    def expect_no_more(self) -> None:
        if self._unread:
            raise InputError(f"unknown field {quote(next(iter(self._unread)))}; remove it")
