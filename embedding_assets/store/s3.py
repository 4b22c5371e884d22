"""The connection to S3-compatible object storage. Every request goes through `request`."""

import errno
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from fsspec.asyn import get_loop, sync

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError, install_hint
from embedding_assets.core.options import S3
from embedding_assets.store.cache import Cache, Connection
from embedding_assets.store.known import StatusCache
from embedding_assets.store.status import Status

T = TypeVar("T")

_PAUSES = (0.2, 0.5, 1, 2, 4, 8, 8, 8)
"""Seconds between the tries of one request."""
_CLIENT_LIBRARIES = ("aiobotocore", "aiohttp", "botocore", "fsspec", "urllib3")
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = (
    "409",
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
)
_REMEDIES = {
    "ExpiredToken|InvalidToken|TokenRefresh|TokenRetrieval|SSOToken": (
        "The temporary credentials have expired or are not valid. Renew them, and run again."
    ),
    "InvalidObjectState": "The object is archived. Restore it, and run again.",
    "RequestTimeTooSkewed": "Set this machine's clock right.",
    "Redirect|AuthorizationHeaderMalformed|301": "Set AWS_DEFAULT_REGION to the bucket's region.",
    "501": (
        "The server lacks a feature. A store needs conditional writes; if checksums are what it "
        "lacks, set AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
    ),
    "Credential|Profile|401|403": (
        "Check the path, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
    ),
}
"""Advice for the user, by a pattern for the error code or status. The first match applies."""


def _answer(response: dict[str, Any]) -> tuple[int, str]:
    """Return a response's HTTP status and error code.

    The rest of the server's message can quote a key, so it is never passed on.
    """
    status = int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    code = response.get("Error", {}).get("Code") or ""
    return status, code if re.fullmatch(r"[A-Z][\w.]{1,63}", code) else str(status)


def _pause(attempts: int, response: Any, caught_exception: Exception | None, **_: Any) -> Any:
    """Return the seconds to wait before a retry, or None for no retry.

    botocore calls this after each try of each request, including each part of an upload. Its own
    policy does not retry the 400 and 409 errors that AWS says to retry.
    """
    if caught_exception is not None:
        problem = f"does not answer ({type(caught_exception).__name__})"
    else:
        status, code = _answer(response[1])
        if response[0].status_code not in _TRANSIENT_STATUSES and code not in _TRANSIENT_CODES:
            return None
        problem = f"keeps failing ({_describe(status, code)})"
    if attempts > len(_PAUSES):
        raise ConnectionAbortedError(errno.ECONNABORTED, f"The object store {problem}")
    return _PAUSES[attempts - 1]


def _describe(status: int, code: str) -> str:
    return code if code == str(status) else f"{status} {code}"


def _connect() -> Any:
    try:
        import s3fs
        from aiobotocore.session import AioSession  # type: ignore[import-untyped]
    except ImportError:
        raise PipelineError(f"An {S3} path needs s3fs; {install_hint('s3')}.") from None
    session = AioSession()
    session.register("needs-retry.s3", _pause)
    once = {"retries": {"mode": "standard", "total_max_attempts": 1}}
    is_public = sync(get_loop(), session.get_credentials) is None
    options = {"use_listings_cache": False, "skip_instance_cache": True}
    system = s3fs.S3FileSystem(is_public, session=session, config_kwargs=once, **options)
    system.retries = 1
    return system


def get_object(system: Any, address: str, last: int | None) -> tuple[Status, bytes]:
    """Fetch an object's status and its bytes, or only its `last` bytes, in one request."""
    bucket, key, _ = system.split_path(address)
    part = {"Range": f"bytes=-{last}"} if last else {}

    async def get() -> tuple[Status, bytes]:
        answer = await system._call_s3("get_object", Bucket=bucket, Key=key, **part)
        async with answer["Body"]:
            data = await answer["Body"].read()
        size = int(answer.get("ContentRange", "").rpartition("/")[2] or len(data))
        return Status.of_object(size, answer), data

    found: tuple[Status, bytes] = sync(system.loop, get)
    return found


def _refusal(system: Any, address: str, error: Exception) -> tuple[int, str]:
    """Return the server's status and error code, or 0 and the error's type if it gave no answer."""
    cause = error.__cause__ or error
    if not isinstance(response := getattr(cause, "response", None), dict):
        return 0, type(error).__name__
    status, code = _answer(response)
    if getattr(cause, "operation_name", "") == "HeadObject" and status in (400, 403):
        # The answer to a HEAD has no body, and so no code. Ask for one with a GET of nothing.
        bucket, key, _ = system.split_path(address)
        try:
            system.call_s3("get_object", Bucket=bucket, Key=key, IfMatch='"none"')
        except Exception as again:
            if (answer := _refusal(system, address, again))[0] == status:
                return answer
    return status, code


class ObjectStorage:
    """One pipeline's S3 client and local copies. Each process makes its own on first use."""

    def __init__(self, cache_bytes: float) -> None:
        self._cache_bytes, self.known = cache_bytes, StatusCache()
        self._own = Connection(_connect, cache_bytes)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._cache_bytes,)

    @property
    def cache(self) -> Cache:
        return self._own()[1]

    def request(self, address: str, call: Callable[[Any], T]) -> T:
        """Call `call` with the s3fs file system, and translate its errors for the user.

        Each request within the call is retried on its own. The whole call is repeated only if a
        download breaks off, or the server has forgotten an upload.
        """
        system, pauses = self._own()[0], iter(_PAUSES)
        while True:
            try:
                return call(system)
            except ConnectionAbortedError as error:
                raise ConnectionError(error.errno, error.strerror, address) from None
            except Exception as error:
                status, code = _refusal(system, address, error)
                if code != "NoSuchUpload":
                    _raise_unless_transient(address, error, status, code)
                if (pause := next(pauses, None)) is None:
                    problem = f"The object store does not answer ({code})"
                    raise ConnectionError(errno.ECONNABORTED, problem, address) from None
                time.sleep(pause)


def _raise_unless_transient(address: str, error: Exception, status: int, code: str) -> None:
    if isinstance(error, FileNotFoundError):
        raise FileNotFoundError(errno.ENOENT, "No such object or bucket", address) from None
    if status == 416:
        raise EOFError from None
    if status == 412:
        raise FileExistsError(errno.EEXIST, "Another writer won", address) from None
    answer = _describe(status, code) if status else code
    remedy = next((text for key, text in _REMEDIES.items() if re.search(key, answer)), None)
    if status or remedy:
        remedy = remedy or "Look the code up in the server's manual, and check AWS_ENDPOINT_URL."
        raise EmbeddingAssetsError(
            f"Access to {address} was refused ({answer}). {remedy}"
        ) from None
    of_the_client = type(error).__module__.startswith(_CLIENT_LIBRARIES)
    if not (of_the_client or isinstance(error, ConnectionError | TimeoutError)):
        raise error
