"""Which rows the grid manager may see, and in which words."""

from collections.abc import Iterable, Sequence

from ec2gahp.ledger.records import Launch, Stop
from ec2gahp.ledger.states import LaunchState, StopState
from ec2gahp.lifecycle import listings
from ec2gahp.lifecycle.context import Context
from ec2gahp.lifecycle.merge import Merged, Row
from ec2gahp.model import GOING, Instance, SpotRequest
from ec2gahp.wire.codec import NULL

_NO_GROUP = "-"
# Its own states for a job that awaits its stop. Seeing no change, it waits on; any other state
# would use up one of its three retries, after which it abandons the instance.
_STOPPING, _CANCELLING = "cancelling", "cancelling-spot"


def instances(context: Context, merged: Merged[Instance]) -> Iterable[Instance]:
    _show_as(_STOPPING, merged)
    _leave_out_abandoned(context, merged.rows)
    return merged.rows.values()


def _leave_out_abandoned(context: Context, rows: dict[str, Instance]) -> None:
    """After a hold, it keeps a pointer from the ended instance to the freed job, and follows it
    whenever a row names that instance. It takes no row for an end, too."""
    # Elsewhere, it does not believe `shutting-down`.
    gone = GOING if context.state.server_type == "Amazon" else ("terminated",)
    for stop in context.records.all(Stop):
        if stop.spot:
            continue
        if stop.state is StopState.REPORTED:
            rows.pop(stop.id, None)
        elif stop.id not in rows or rows[stop.id].state in gone:  # its job is waiting for this
            listings.note_reported(context, stop)
    # A held job that first hears of its instance as ended sends no STOP. Any other sends START.
    for launch in context.records.all(Launch):
        is_news = launch.state in (LaunchState.FOUND, LaunchState.FOUND_ENDED)
        if is_news and (row := rows.get(launch.instance or "")):
            if row.state in gone:
                del rows[row.id]
            else:
                listings.note_reported(context, launch)


def show_cancellations(context: Context, merged: Merged[SpotRequest]) -> None:
    _show_as(_CANCELLING, merged)
    for row in merged.rows.values():
        is_void = row.state == "cancelled" and not row.instance
        if is_void and (stop := context.records.stop(row.id)):
            listings.note_reported(context, stop)


def _show_as(state: str, merged: Merged[Row]) -> None:
    for name in merged.stopping:
        if name in merged.rows:
            merged.rows[name] = merged.rows[name]._replace(state=state)


def instance_fields(row: Instance) -> Sequence[str | None]:
    """A reason that it does not know holds the job, even on a live instance."""
    if row.reason is None:
        return row[:8]
    reason = row.reason.replace("SpotInstanceShutdown", "SpotInstanceTermination")
    return row._replace(reason=reason if row.ended else None)[:8]


def spot_fields(row: SpotRequest) -> SpotRequest:
    """It matches a missing launch group to any job without a token, lets a released job adopt
    its cancelled request, and aborts on `active` without an instance."""
    if row.state == "active" and not row.instance:
        row = row._replace(state="open")
    is_void = row.state in ("cancelled", _CANCELLING) and not row.instance
    if is_void or row.token in (None, NULL):
        row = row._replace(token=_NO_GROUP)
    return row
