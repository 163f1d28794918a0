"""Why EC2 ends an instance or a spot request, and whose doing that is.

From the API Reference ("StateReason") and the User Guide ("Spot request status").
"""

import enum
from typing import NamedTuple


class Blame(enum.Enum):
    NORMAL = enum.auto()  # the job's or the user's own doing
    INTERRUPTED = enum.auto()  # EC2 took a spot instance back
    TROUBLE = enum.auto()  # EC2's own: asking again may work
    FATAL = enum.auto()  # asking again would end the same way


class Ending(NamedTuple):
    code: str  # EC2's reason or status code; the state, if it gave none
    blame: Blame
    advice: str


_SHUT_DOWN = Blame.NORMAL, "It was shut down from inside."
_BY_USER = Blame.NORMAL, "Somebody with the account's keys ended it."
_RECLAIMED = Blame.INTERRUPTED, "EC2 took the spot instance back. Run the job again."
_OUTBID = Blame.INTERRUPTED, "The spot price rose above the job's. Raise it, or run the job again."
_NO_CAPACITY = Blame.TROUBLE, "EC2 had no capacity. Ask again, or choose another type or zone."
_FAULT = Blame.TROUBLE, "EC2 had a fault of its own. Ask again."
_VOLUME_QUOTA = Blame.TROUBLE, "The quota of EBS storage is full. Delete volumes, or raise it."
_KMS = Blame.FATAL, "Check that the volumes' KMS key is enabled, and that these keys may use it."

_REASONS = {
    "Client.InstanceInitiatedShutdown": _SHUT_DOWN,
    "Client.UserInitiatedShutdown": _BY_USER,
    "Client.UserInitiatedHibernate": (Blame.NORMAL, "Somebody hibernated it."),
    "Client.InstanceTerminated": (Blame.FATAL, "It was ended while an image was made of it."),
    "Client.InternalError": (
        Blame.FATAL,
        "It could not launch. Most often, these keys may not use its volumes' KMS key.",
    ),
    "Client.InvalidKMSKey.InvalidState": _KMS,
    "Client.InvalidSnapshot.NotFound": (
        Blame.FATAL,
        "A snapshot of the image or the device mapping is gone, or is not shared with the account.",
    ),
    "Client.VolumeLimitExceeded": _VOLUME_QUOTA,
    "Server.InsufficientInstanceCapacity": _NO_CAPACITY,
    "Server.InternalError": _FAULT,
    "Server.ScheduledStop": (Blame.TROUBLE, "EC2 retired its host. Run the job again."),
    "Server.SpotInstanceShutdown": _RECLAIMED,
    "Server.SpotInstanceTermination": _RECLAIMED,
}
_STATUSES = {
    "canceled-before-fulfillment": _BY_USER,
    "request-canceled-and-instance-running": _BY_USER,
    "instance-stopped-by-user": _BY_USER,
    "instance-terminated-by-user": _BY_USER,
    "spot-instance-terminated-by-user": _BY_USER,
    "fulfilled": (Blame.NORMAL, "It has had its instance."),
    "instance-stopped-by-price": _OUTBID,
    "instance-terminated-by-price": _OUTBID,
    "instance-stopped-by-experiment": _RECLAIMED,
    "instance-stopped-capacity-oversubscribed": _RECLAIMED,
    "instance-stopped-no-capacity": _RECLAIMED,
    "instance-terminated-by-experiment": _RECLAIMED,
    "instance-terminated-by-schedule": _RECLAIMED,
    "instance-terminated-by-service": _RECLAIMED,
    "instance-terminated-capacity-oversubscribed": _RECLAIMED,
    "instance-terminated-launch-group-constraint": _RECLAIMED,
    "instance-terminated-no-capacity": _RECLAIMED,
    "marked-for-stop": _RECLAIMED,
    "marked-for-stop-by-experiment": _RECLAIMED,
    "marked-for-termination": _RECLAIMED,
    # AWS documents these for open requests, but requests do fail with them.
    "az-group-constraint": _NO_CAPACITY,
    "capacity-not-available": _NO_CAPACITY,
    "capacity-oversubscribed": _NO_CAPACITY,
    "launch-group-constraint": _NO_CAPACITY,
    "placement-group-constraint": _NO_CAPACITY,
    "not-scheduled-yet": _FAULT,
    "pending-evaluation": _FAULT,
    "pending-fulfillment": _FAULT,
    "price-too-low": (Blame.TROUBLE, "The spot price is above the job's. Raise it, or wait."),
    "limit-exceeded": _VOLUME_QUOTA,
    "schedule-expired": (Blame.TROUBLE, "It expired before EC2 had capacity. Ask again."),
    "system-error": _FAULT,
    "bad-parameters": (
        Blame.FATAL,
        "Check the image, type, key pair, groups and profile. The request's status in EC2 names"
        " the bad one.",
    ),
    "constraint-not-fulfillable": (Blame.FATAL, "Check that the zone exists and offers the type."),
}
_UNKNOWN = Blame.FATAL, "Look it up in EC2's console, which has the full reason."

_INSTANCE_ENDS = ("shutting-down", "terminated", "stopping", "stopped", "shutoff")
_REQUEST_ENDS = ("cancelled", "closed", "failed", "disabled")


def of_instance(state: str, reason: str | None) -> Ending | None:
    """None while it lives. Other clouds give no reason, and EC2 none for an old instance."""
    if state == "error":  # OpenStack's, which no instance leaves by itself
        return Ending(state, Blame.FATAL, "The cloud could not run it; its console has the reason.")
    if state not in _INSTANCE_ENDS:
        return None
    if not reason:
        return Ending(state, Blame.NORMAL, "The service gives no reason.")
    unlisted = _FAULT if reason.startswith("Server.") else _KMS if "KMS" in reason else _UNKNOWN
    return Ending(reason, *_REASONS.get(reason, unlisted))


def of_spot_request(state: str, status: str | None) -> Ending | None:
    """None while it lives. Its instance, if it has one, may outlive it."""
    if state not in _REQUEST_ENDS:
        return None
    # A cancellation shows in the state first, while the status is still that of the wait.
    waiting = _STATUSES.get(status or "", _NO_CAPACITY)[0] is Blame.TROUBLE
    if state == "cancelled" and waiting and status not in ("schedule-expired", "system-error"):
        return Ending(status or state, *_BY_USER)
    return Ending(status or state, *(_STATUSES.get(status, _UNKNOWN) if status else _FAULT))
