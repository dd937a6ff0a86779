"""The fork server that a command starts ahead of time."""

import psutil

from orchestrator.cluster.node import spare


def children():
    return {child.pid for child in psutil.Process().children()}


def test_a_claimed_server_is_the_one_that_was_started_and_outlives_the_block():
    before = children()
    with spare.started():
        started = children() - before
        server = spare.claim()
    assert children() - before == started and len(started) == 1
    server.close()
    assert children() <= before


def test_one_that_has_missed_a_variable_is_replaced(monkeypatch):
    before = children()
    with spare.started():
        stale = children() - before
        monkeypatch.setenv("SET_MEANWHILE", "1")
        server = spare.claim()
        (fresh,) = children() - before
    server.close()
    assert fresh not in stale
