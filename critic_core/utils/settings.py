"""Comparison of the settings that a resumed run must share with the stored one."""

from collections.abc import Mapping


def describe_changed_settings(stored: Mapping[str, object], current: Mapping[str, object]) -> list[str]:
    """Return one description for each key of `current` whose value differs in `stored`."""
    return [f"{key} was {stored.get(key)}, now {value}" for key, value in current.items() if stored.get(key) != value]
