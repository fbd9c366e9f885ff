"""Switching the example plugins on and off."""

import contextlib
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "examples"

on_and_off = pytest.mark.parametrize("is_on", [True, False], ids=["on", "off"])


def example(name, is_on=True, **settings):
    """Its entry under `plugins`."""
    return {name: {"path": str(FOLDER / f"{name}.py"), "enabled": is_on, **settings}}


def holding_only(is_on):
    """Around assertions that must fail once the plugin is off, or they would prove nothing about it."""
    return contextlib.nullcontext() if is_on else pytest.raises(AssertionError)
