"""Reads events as the log spells them, apart from launch's own parser."""

import json


def events_in(log, name):
    events = [json.loads(line.partition("@launch/1 ")[2]) for line in log.splitlines() if "@launch/1 " in line]
    return [event for event in events if event["event"] == name]
