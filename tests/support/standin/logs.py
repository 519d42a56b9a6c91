"""CloudWatch Logs as its documentation describes it, with the awkward parts that moto leaves out."""

import json
import math
import threading
import time
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from operator import itemgetter

from tests.support.standin.rules import check_shape
from tests.support.standin.wire import Refusal

GROUP = "/aws/sagemaker/TrainingJobs"
_PAGE_BYTES = 2**20
_EVENT_OVERHEAD = 26


@dataclass(frozen=True)
class _Generated:
    """A stream of any length that takes no memory."""

    count: int
    first: int
    stride: int
    start: int

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        number = self.first + index * self.stride
        return self.start + number, f"[rank {self.first}] line {number} of a generated log, as long as a usual one is"


class Logs:
    """Streams are named JOB/HOST-EPOCH, and hold (milliseconds, message) in order of arrival."""

    def __init__(self):
        self.streams = {}
        self._lock = threading.Lock()
        self.reset()

    def reset(self):
        self.empty_pages = False  # every page of events is preceded by an empty one
        self.page_events = 10_000
        self.rate_limit = None  # GetLogEvents calls in any one second
        self.throttled = 0
        self.events_served = 0
        self._recent_calls = deque()

    def write(self, stream, message, at=None):
        """An `at` in the past, in seconds since the epoch, makes an event that arrived late."""
        with self._lock:
            # Rounded up, or the first line of a phase could seem older than the phase.
            stamp = math.ceil(1000 * time.time()) if at is None else round(1000 * at)
            self.streams.setdefault(stream, []).append((stamp, message))

    def generate(self, job, hosts, lines):
        """`lines` in all, a millisecond apart and dealt among the hosts. Each holds `line N`, with N in time order."""
        start = int(time.time()) - 600 - lines // 1000
        for host in range(hosts):
            count = len(range(host, lines, hosts))
            self.streams[f"{job}/algo-{host + 1}-{start}"] = _Generated(count, host, hosts, start * 1000)

    def lines(self, job):
        with self._lock:
            events = [event for name, held in self.streams.items() if name.startswith(f"{job}/") for event in held]
        return [message for _, message in sorted(events, key=itemgetter(0))]

    def answer(self, operation, parameters):
        check_shape("logs", operation, parameters)
        handlers = {"DescribeLogStreams": self._describe, "GetLogEvents": self._get, "FilterLogEvents": self._filter}
        handler = handlers.get(operation)
        if not handler:
            raise Refusal("UnknownOperationException", f"the stand-in has no {operation}")
        with self._lock:
            if parameters.pop("logGroupName") != GROUP or not self.streams:
                raise Refusal("ResourceNotFoundException", "The specified log group does not exist.")
            return handler(parameters)

    def _describe(self, parameters):
        names = sorted(name for name in self.streams if name.startswith(parameters.get("logStreamNamePrefix", "")))
        names = [name for name in names if name > parameters.get("nextToken", "")]
        page = names[: parameters.get("limit", 50)]
        # lastEventTimestamp may lag by an hour, so here it never moves.
        fields = ("creationTime", "firstEventTimestamp", "lastEventTimestamp")
        streams = [{"logStreamName": name, **dict.fromkeys(fields, self.streams[name][0][0])} for name in page]
        return {"logStreams": streams} | ({"nextToken": page[-1]} if len(page) < len(names) else {})

    def _filter(self, parameters):
        """Knows only a phrase in quotes. Each page has one stream's matches, and so may be empty."""
        phrase, since = json.loads(parameters["filterPattern"]), parameters.get("startTime", 0)
        names = sorted(name for name in self.streams if name.startswith(parameters["logStreamNamePrefix"]))
        place = int(parameters.get("nextToken", 0))
        events = [
            {"logStreamName": name, "timestamp": timestamp, "message": message}
            for name in names[place : place + 1]
            if not isinstance(self.streams[name], _Generated)
            for timestamp, message in self.streams[name]
            if phrase in message and timestamp >= since
        ]
        return {"events": events} | ({"nextToken": str(place + 1)} if place + 1 < len(names) else {})

    def _get(self, parameters):
        self._count_against_the_rate_limit()
        events = self.streams.get(parameters["logStreamName"])
        if events is None:
            raise Refusal("ResourceNotFoundException", "The specified log stream does not exist.")
        token = parameters.get("nextToken")
        first = bisect_left(events, parameters.get("startTime", 0), key=itemgetter(0))
        forward = token.startswith("f/") if token else parameters.get("startFromHead", False)
        if token and forward and not parameters.get("startFromHead"):
            raise Refusal("InvalidParameterException", "A forward token needs startFromHead.")
        place = int(token.split("/")[1]) if token else first if forward else len(events)
        ahead = range(max(place, first), len(events)) if forward else range(place - 1, first - 1, -1)

        page, size, mark = [], 0, ""
        if self.empty_pages and ahead and not (token or "").endswith("/after-a-gap"):
            ahead, mark = (), "/after-a-gap"
        for index in ahead[: min(self.page_events, parameters.get("limit", 10_000))]:
            timestamp, message = events[index]
            size += len(message) + _EVENT_OVERHEAD
            if size > _PAGE_BYTES and page:
                break
            page.append({"timestamp": timestamp, "message": message, "ingestionTime": timestamp})
        self.events_served += len(page)
        low, high = (place, place + len(page)) if forward else (place - len(page), place)
        return {
            "events": page if forward else page[::-1],
            "nextForwardToken": f"f/{high}{mark}",
            "nextBackwardToken": f"b/{low}{mark}",
        }

    def _count_against_the_rate_limit(self):
        now = time.monotonic()
        while self._recent_calls and self._recent_calls[0] <= now - 1:
            self._recent_calls.popleft()
        if self.rate_limit and len(self._recent_calls) >= self.rate_limit:
            self.throttled += 1
            raise Refusal("ThrottlingException", "Rate exceeded")
        self._recent_calls.append(now)
