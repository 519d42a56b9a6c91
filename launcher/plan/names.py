"""Job names that SageMaker accepts."""

from __future__ import annotations

import hashlib
import re
import secrets
import time
import unicodedata

JOB_NAME = re.compile(r"[a-zA-Z0-9-]{1,63}")
_LONGEST = 63
_SUFFIX = re.compile(r"-\d{6}-\d{6}-[0-9a-f]{4}$|-k[0-9a-f]{17}$")
_LONGEST_BASE = _LONGEST - len("-261225-120000-abcd")


def base_name(name: str) -> str:
    """A spec's name cut down to ASCII letters, digits and dashes, short enough for a suffix."""
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-zA-Z0-9]+", "-", letters).strip("-")[:_LONGEST_BASE].rstrip("-") or "job"


def job_name(name: str, idempotency_key: str | None = None) -> str:
    """A new name each time, or the same one for the same key."""
    if idempotency_key is not None:
        return f"{base_name(name)}-k{hashlib.sha256(idempotency_key.encode()).hexdigest()[:17]}"
    return f"{base_name(name)}-{time.strftime('%y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


def without_suffix(job: str) -> str:
    return _SUFFIX.sub("", job)
