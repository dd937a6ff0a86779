"""Programs and configs that were written against a release keep working."""

import json

import pytest
import surface
from helpers import ROOT

import orchestrator

RELEASES = [json.loads(file.read_text()) for file in (ROOT / "tests/stored").glob("surface-*.json")]


def each(section):
    rows = [row for release in RELEASES for row in release[section].items()]
    return pytest.mark.parametrize(("name", "released"), rows, ids=[name for name, _ in rows])


@each("parameters")
def test_a_name_takes_its_arguments_and_needs_no_more(name, released):
    assert name in orchestrator.__all__
    now = surface.parameters_of(getattr(orchestrator, name))
    by_position = [one for one in released if one[1].startswith("POSITIONAL")]
    assert now[: len(by_position)] == by_position
    assert [one for one in released if one not in now] == []
    assert [one for one in now if one not in released and one[2] is None] == []


@each("members")
def test_a_class_keeps_its_members(name, released):
    assert set(released) <= set(surface.members_of(getattr(orchestrator, name)))


@each("flags")
def test_a_command_keeps_its_flags(name, released):
    assert set(released) <= set(surface.flags_of(name))


@each("keys")
def test_a_key_keeps_its_default(name, released):
    now = surface.keys_of(name)
    assert {key: now.get(key, "gone") for key in released} == released


@each("ids")
def test_a_trial_keeps_its_id(name, released):
    assert surface.ids_of(name) == released
