"""What depends on the HTTP library under huggingface-hub: requests before 1.0, and httpx from then on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import huggingface_hub.utils

_client: Any = huggingface_hub.utils
_ON_HTTPX = hasattr(_client, "http_stream_backoff")


@contextlib.contextmanager
def undecoded(url: str, **options: Any) -> Iterator[Iterator[bytes]]:
    """The body's bytes as they arrive, after the client's own retries."""
    if _ON_HTTPX:
        request = _client.http_stream_backoff("GET", url, **options)
    else:
        request = _client.http_backoff("GET", url, stream=True, **options)
    with request as response:
        _client.hf_raise_for_status(response)
        yield response.iter_raw() if _ON_HTTPX else response.raw.stream(decode_content=False)


@contextlib.contextmanager
def silence_limited(seconds: float) -> Iterator[None]:
    """Listing and committing take no timeout, and would wait for ever."""
    session = _client.get_session()
    send = session.send

    def limit(request: Any) -> None:
        request.extensions["timeout"] = {phase: own or seconds for phase, own in request.extensions["timeout"].items()}

    def send_limited(request: Any, timeout: float | None = None, **options: Any) -> Any:
        return send(request, timeout=timeout or seconds, **options)

    with contextlib.ExitStack() as undo:
        if _ON_HTTPX:
            session.event_hooks["request"].append(limit)
            undo.callback(session.event_hooks["request"].remove, limit)
        else:
            session.send = send_limited
            undo.callback(setattr, session, "send", send)
        yield
