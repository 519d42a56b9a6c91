"""What a host does for each thing that can happen to an attempt. No process is started."""

from dataclasses import replace

import pytest

from launcher.contract.events import Failure
from launcher.runtime.supervisor.outcome import AttemptFacts, Decision, HostEnding, decide

DONE = HostEnding(finished=True, left_early=[], started=True, alone=False, has_model=True, saved=True)
CUT_SHORT = replace(DONE, finished=False)
ALL_DONE = {"algo-1": DONE, "algo-2": DONE}
LEFT_EARLY = {"algo-1": CUT_SHORT, "algo-2": replace(DONE, left_early=[3, 2])}
LOST = {"endings": {"algo-1": CUT_SHORT}, "lost": {"algo-2"}}
STOP = {"stopped_at": 5.0}
PARKED_UNTIL = 99.0

ERROR = Failure("algo-2", "division by zero", time=2, rank=2)
LATER_ERROR = Failure("algo-1", "no such key", time=3, rank=1)
KNOCK_ON = Failure("algo-1", "connection closed by peer", time=1, rank=0, knock_on=True)
VANISHED = Failure("algo-2", "went away without a word", time=2, knock_on=True, kind="network")
STALL = Failure("algo-2", "stalled", time=2, kind="stall")
EXIT_143 = Failure("algo-2", "exited with code 143", time=2, rank=2)
UNEVEN = replace(
    KNOCK_ON, advice="Rank 2 had already exited with code 0. Every rank must run the same number of steps."
)
NOT_RESTARTED = Failure(
    "algo-1", "algo-2 went away, and the platform did not restart the job", time=PARKED_UNTIL, kind="network"
)

COMPLETE, STOPPED, PARK = Decision(0), Decision(143), Decision(None)
STOPPED_UNASKED = Decision(143, failure_file=EXIT_143)


def failed(cause):
    return Decision(1, cause, failure_file=cause)


def facts(spot, happened):
    return AttemptFacts("algo-1", 2, spot, **{"endings": dict.fromkeys(ALL_DONE, CUT_SHORT), **happened})


# What happened, whether the platform signalled, and the decisions on demand and on spot.
ENDED = {
    "all finish": ({"endings": ALL_DONE}, False, COMPLETE, COMPLETE),
    "all finish in spite of a stop": ({"endings": ALL_DONE, **STOP}, True, COMPLETE, COMPLETE),
    "a failure outweighs finishing": ({"endings": ALL_DONE, "failures": [ERROR]}, False, failed(ERROR), failed(ERROR)),
    "the first real error": ({"failures": [KNOCK_ON, LATER_ERROR, ERROR]}, False, failed(ERROR), failed(ERROR)),
    "only a knock-on error": ({"failures": [KNOCK_ON]}, False, failed(KNOCK_ON), failed(KNOCK_ON)),
    "uneven steps": ({"endings": LEFT_EARLY, "failures": [KNOCK_ON]}, False, failed(UNEVEN), failed(UNEVEN)),
    "an error after a rank left": ({"endings": LEFT_EARLY, "failures": [ERROR]}, False, failed(ERROR), failed(ERROR)),
    "a host's fault after a rank left": (
        {"endings": LEFT_EARLY, "failures": [VANISHED]},
        False,
        failed(VANISHED),
        failed(VANISHED),
    ),
    "the platform stops it": (STOP, True, STOPPED, PARK),
    "the platform stops a peer": (STOP, False, STOPPED, PARK),
    "a stop before the peer joined": ({"endings": {"algo-1": DONE}, **STOP}, True, STOPPED, PARK),
    "a stop excuses knock-on errors": ({"failures": [KNOCK_ON], **STOP}, True, STOPPED, PARK),
    "a save fails in a stop": ({"failures": [ERROR], **STOP}, True, failed(ERROR), Decision(None, ERROR, ERROR)),
    "a rank stops it": ({"stopped_by": EXIT_143, **STOP}, False, STOPPED_UNASKED, PARK),
    "a rank stops before the signal comes": ({"stopped_by": EXIT_143, **STOP}, True, STOPPED, PARK),
    "a host is lost": (
        {"failures": [KNOCK_ON, VANISHED], **LOST},
        False,
        failed(VANISHED),
        Decision(None, VANISHED, VANISHED),
    ),
    "a host is lost in a stop": ({**LOST, **STOP}, False, STOPPED, PARK),
    "a stalled host does not answer": ({"failures": [STALL], **LOST}, False, failed(STALL), failed(STALL)),
}

# What happened, and the decisions without and with a signal by the end of the wait.
PARKED = {
    "a stop": (STOP, STOPPED, STOPPED),
    "a rank stops it": ({"stopped_by": EXIT_143, **STOP}, STOPPED_UNASKED, STOPPED),
    "a host is lost": ({**LOST, **STOP}, failed(NOT_RESTARTED), STOPPED),
    "a host is lost, with knock-on errors": ({"failures": [KNOCK_ON], **LOST, **STOP}, failed(NOT_RESTARTED), STOPPED),
    "a host is lost, and a save fails": ({"failures": [ERROR], **LOST, **STOP}, failed(ERROR), failed(ERROR)),
}


@pytest.mark.parametrize(("happened", "signalled", "on_demand", "on_spot"), ENDED.values(), ids=ENDED)
def test_what_a_host_does_when_all_ranks_have_left(happened, signalled, on_demand, on_spot):
    assert decide(facts(False, happened), signalled=signalled) == on_demand
    assert decide(facts(True, happened), signalled=signalled) == on_spot


@pytest.mark.parametrize(("happened", "unsignalled", "signalled"), PARKED.values(), ids=PARKED)
def test_what_a_parked_host_does_when_the_platform_has_not_ended_it(happened, unsignalled, signalled):
    assert decide(facts(True, happened), signalled=False, parked_until=PARKED_UNTIL) == unsignalled
    assert decide(facts(True, happened), signalled=True, parked_until=PARKED_UNTIL) == signalled
