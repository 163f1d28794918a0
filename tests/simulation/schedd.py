"""The job queue: what outlives a grid manager, and what users and the release policy do to it."""

from dataclasses import dataclass, field

from ec2gahp.failures import TRANSIENT_MARK

IDLE, RUNNING, HELD, REMOVED, COMPLETED = "idle", "running", "held", "removed", "completed"
BY_USER = "condor_hold"
MOST_HOLDS = 10  # as `ec2gahp config` has it
_TIRED_OF_STOPPING = ("42/16", "42/18")


@dataclass
class Ad:
    """The attributes that a grid manager copies, changes and writes back."""

    status: str = IDLE
    on_release: str = IDLE
    hold_code: str = ""
    hold_reason: str = ""
    system_holds: int = 0
    managed: bool = False
    token: str | None = None
    instance: str | None = None
    request: str | None = None
    key: str | None = None
    server_type: str | None = None
    remote_status: str | None = None


@dataclass(eq=False)
class Job:
    name: str
    image: str
    price: str | None = None
    key_file: str | None = None
    ad: Ad = field(default_factory=Ad)
    names: set = field(default_factory=set)  # every token and id that it was ever given
    # Turns of its life that the limits of the promise depend on.
    stopped: set = field(default_factory=set)  # ids for which a stop was asked
    released_mid_stop: set = field(default_factory=set)
    skipped_key_pair: bool = False
    dropped_for_want_of_a_slot: str | None = None  # its token, if its manager had not asked yet
    unrecorded_hold: tuple = ("", "")  # why its manager gave up on it while it was held already
    held_at: float = 0

    @property
    def hold_passes(self):
        ad = self.ad
        return ad.hold_reason.startswith(TRANSIENT_MARK) or ad.hold_code in _TIRED_OF_STOPPING


class Schedd:
    def __init__(self, trace, changed):
        self.queue = []
        self.ever = []
        self._trace = trace
        self._changed = changed

    def submit(self, job):
        self.queue.append(job)
        self.ever.append(job)
        self._note(job, f"submitted: {job.image}, price {job.price}, key file {job.key_file}")

    def hold(self, job):
        if job in self.queue and job.ad.status in (IDLE, RUNNING):
            job.ad.status, job.ad.hold_code, job.ad.hold_reason = HELD, BY_USER, ""
            self._note(job, "held")

    def release(self, job):
        if job in self.queue and job.ad.status == HELD:
            job.ad.status, job.ad.hold_code, job.ad.hold_reason = job.ad.on_release, "", ""
            job.unrecorded_hold = ("", "")
            self._note(job, "released")

    def remove(self, job):
        if job in self.queue and job.ad.status != COMPLETED:
            job.ad.status = REMOVED
            self._note(job, "removed")

    def will_release(self, job):
        return job.ad.status == HELD and job.hold_passes and job.ad.system_holds <= MOST_HOLDS

    def tidy(self):
        """The schedd's own periodic work."""
        for job in list(self.queue):
            if self.will_release(job):
                self.release(job)
            if job.ad.status == REMOVED and not (job.ad.managed or job.ad.token):
                self.queue.remove(job)

    def wanting_a_manager(self):
        return [job for job in self.queue if job.ad.managed or job.ad.status != HELD]

    def _note(self, job, text):
        self._trace("user", f"{job.name} {text}")
        self._changed()
