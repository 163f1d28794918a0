"""The one exception that a request fails with, and the kinds that decide what happens next."""

import enum
import re

MAX_MESSAGE = 900  # HTCondor cuts a hold reason at 1,023 bytes
TRANSIENT_MARK = "[transient]"  # SYSTEM_PERIODIC_RELEASE looks for it

_URL_USER = re.compile(r"(?<=://)[^/\s]*@")


class Kind(enum.Enum):
    TRANSIENT = "transient"
    THROTTLED = "throttled"
    CAPACITY = "capacity"
    SUSPECT = "suspect"  # keys refused or unusable: a wrong clock or a half-written file does that
    DENIED = "denied"  # the same, confirmed
    FATAL = "fatal"


class Failure(Exception):
    """`code` and `message` go on the wire; `aws_code` is the service's own, if it gave one.

    `in_doubt` says that the call may have taken effect all the same.
    """

    def __init__(
        self,
        code: str,
        message: str,
        kind: Kind = Kind.FATAL,
        *,
        aws_code: str = "",
        in_doubt: bool = False,
    ) -> None:
        self.code = code
        self.message = one_line(message)
        self.kind = kind
        self.aws_code = aws_code
        self.in_doubt = in_doubt
        super().__init__(self.message)

    @property
    def passing(self) -> bool:
        """Whether the same request may work later without anybody mending anything."""
        return self.kind in (Kind.TRANSIENT, Kind.THROTTLED, Kind.CAPACITY)

    def but(
        self,
        *,
        code: str | None = None,
        message: str | None = None,
        kind: Kind | None = None,
        in_doubt: bool | None = None,
    ) -> "Failure":
        return Failure(
            code or self.code,
            message or self.message,
            kind or self.kind,
            aws_code=self.aws_code,
            in_doubt=self.in_doubt if in_doubt is None else in_doubt,
        )


def bad_argument(message: str) -> Failure:
    return Failure("E_INVALID_ARGUMENT", message)


def one_line(text: str) -> str:
    """Make text fit for a hold reason, a log or a terminal."""
    text = " ".join(_URL_USER.sub("", text[: 8 * MAX_MESSAGE]).split())
    if not text.isprintable():
        text = "".join(c if c.isprintable() else "?" for c in text)
    data = text.encode()
    if len(data) > MAX_MESSAGE:
        return data[: MAX_MESSAGE - 3].decode(errors="ignore") + "..."
    return data.decode()


def describe(error: BaseException) -> str:
    if isinstance(error, Failure):
        return error.message
    return one_line(f"{type(error).__name__}: {error}".removesuffix(": "))
