"""What the grid manager does for one job, as a state machine.

A state is a method. It returns the next state, or nothing to wait until the job is woken.
"""

import dataclasses

from tests.simulation.cloud import now
from tests.simulation.schedd import COMPLETED, HELD, IDLE, REMOVED, RUNNING

_MISSING = "not-found"
_START_INTERVAL = 300
_RETRIES = 3
_NORMAL_ENDS = (
    "Client.InstanceInitiatedShutdown",
    "Client.UserInitiatedShutdown",
    "Server.SpotInstanceTermination",
)


class Tracker:
    def __init__(self, manager, job):
        self.manager = manager
        self.job = job
        self.ad = dataclasses.replace(job.ad)
        self.done = self.leaves_queue = False
        self._saved = dataclasses.replace(job.ad)
        self._state = self.recover
        self._timer = None
        self._asked = self._result = None
        self._remote = self.ad.remote_status
        self._reason = None
        self._news = self._ever_seen = self._missed_before = self._awaits_schedd = False
        self._retries = 0
        self._last_start = -_START_INTERVAL
        self._wants_key = bool(job.key_file)
        self._made_key = bool(job.key_file and self.ad.key)
        if self.ad.instance:
            manager.take_slot(self, by_right=True)
            self._own(self.ad.instance)
        self.wake()

    # What the manager calls.

    def wake(self, seconds=0):
        if self._timer:
            self._timer.cancel()
        self._timer = self.manager.later(seconds, self._advance)

    def see(self, state, instance, reason):
        self._reason = reason
        if instance and not self.ad.instance:
            self._own(instance)
            if self._state == self.seek or self.job.price:
                self._alert()
        self._update(state)

    def miss(self):
        self._reason = None
        self._alert()
        self._update(_MISSING)

    def hear_from_schedd(self):
        ad, theirs = self.ad, self.job.ad
        if theirs.status == ad.status or (ad.status, ad.on_release) == (HELD, REMOVED):
            return
        if ad.status == HELD and self._saved.status != HELD:
            ad.on_release = REMOVED
        for name in ("status", "hold_code", "hold_reason", "system_holds"):
            setattr(ad, name, getattr(theirs, name))
            setattr(self._saved, name, getattr(theirs, name))
        self.wake()

    def write_back(self):
        if self.ad != self._saved:
            for name, value in vars(self.ad).items():
                if value != getattr(self._saved, name):
                    setattr(self.job.ad, name, value)
            self._saved = dataclasses.replace(self.ad)
        if self._awaits_schedd:
            self._awaits_schedd = False
            self.wake()

    # Its machinery.

    def _advance(self):
        while not self.done and self.manager.alive and (state := self._state()):
            self.manager.world.trace("job", f"{self.job.name} {state.__name__}")
            self._state = state
        if self.ad != self._saved or self.done:
            self.manager.contact_soon()

    def _alert(self):
        self._news = True
        self.wake()

    def _update(self, state):
        if state != self.ad.remote_status or not self._ever_seen:
            self._ever_seen = True
            self._assume(state)
            self._alert()

    def _assume(self, state):
        self._remote = self.ad.remote_status = state

    def _take_news(self):
        news, self._news = self._news, False
        return news

    def _own(self, instance):
        self.ad.instance = instance
        self.job.names.add(instance)
        self.manager.by_instance[instance] = self

    def _is_saved(self, *names):
        same = all(getattr(self.ad, name) == getattr(self._saved, name) for name in names)
        self._awaits_schedd |= not same
        return same

    def _ask(self, command, *arguments):
        """The result once it is there. Nothing is sent while the resource counts as down."""
        if self._asked != command and not self.manager.down:
            self._asked, self._result = command, None
            self.manager.request(self._take_result, f"EC2_VM_{command}", *arguments)
        result, self._result = self._result, None
        if result:
            self._asked = None
            if result[1:2] == ["E_CURL_IO"]:
                self.manager.ping_soon()
        return result

    def _take_result(self, result):
        self._result = result
        self.wake()

    def _hold(self, code, reason):
        ad = self.ad
        self.manager.world.trace("job", f"{self.job.name} gives up: {code} {reason}")
        if ad.status != HELD:
            ad.on_release = REMOVED if ad.status == REMOVED else ad.on_release
            ad.status, ad.hold_code, ad.hold_reason = HELD, code, reason
            ad.system_holds += 1
            self.job.held_at = now()
        else:
            self.job.unrecorded_hold = code, reason
        return self.leave

    def _try_again(self, state, code):
        self._retries += 1
        if self._retries <= _RETRIES:
            return state
        return self._hold(code, "The cancellation did not succeed.")

    @property
    def _unwanted(self):
        return self.ad.status in (HELD, REMOVED)

    @property
    def _on_amazon(self):
        return (self.manager.server_type or self.ad.server_type) == "Amazon"

    # The states.

    def recover(self):
        ad = self.ad
        if not self.manager.pinged:
            return None
        if self.manager.keys_refused:
            gone = ad.status == REMOVED and not ad.token
            return self.leave if gone else self._hold("41/9", "The keys were refused.")
        if not ad.token:
            return self.start_afresh
        if not self._on_amazon:
            self._wants_key = self._made_key = True
        if ad.instance:
            return self.keep_instance
        if self.job.price:
            self.job.skipped_key_pair = ad.key not in self.manager.world.network.keys_asked_for
            return self.watch_request if ad.request else self.seek_request
        return self.seek if ad.status == REMOVED or self._wants_key else self.start

    def start_afresh(self):
        ad = self.ad
        self._retries = 0
        self.manager.free_slot(self)
        ad.token = ad.instance = ad.request = ad.server_type = None
        self._assume(None)
        if not self._unwanted:
            ad.status = IDLE
        if not self._is_saved(*vars(ad)):
            return None
        return self.leave if self._unwanted else self.choose_token

    def choose_token(self):
        ad = self.ad
        if self._unwanted:
            return self.start_afresh
        if not self.manager.server_type:
            return None
        ad.server_type = self.manager.server_type
        ad.token = ad.token or self.manager.world.new_token(self.job)
        self._wants_key |= not self._on_amazon
        if self._wants_key:
            ad.key = f"key-{self.job.name}"
            self.manager.world.network.keys_asked_for.discard(ad.key)
        return self.make_key if self._is_saved("token", "key", "server_type") else None

    def make_key(self):
        if self._wants_key:
            if self._unwanted and not self._asked:
                return self.start_afresh
            result = self._ask("CREATE_KEYPAIR", self.ad.key, self.job.key_file or "/dev/null")
            if not result:
                return None
            if result[0] != "0" and "InvalidKeyPair.Duplicate" not in result[-1]:
                return self._hold("40/11", result[-1])
            self._made_key = True
        return self.request_spot if self.job.price else self.start

    def start(self):
        ad, wait = self.ad, self._last_start + _START_INTERVAL - now()
        if wait > 1e-6:
            return self.stop if self._unwanted else self.wake(wait)
        if not self.manager.take_slot(self):
            if self._unwanted and self._last_start < 0:
                self.job.dropped_for_want_of_a_slot = ad.token
            return self.leave if self._unwanted else None
        nothing = [None] * 3
        launch = (self.job.image, ad.key, *nothing, *nothing, ad.token, *nothing, "1", *nothing)
        result = self._ask("START", *launch)
        return result and self._after_start(result)

    def _after_start(self, result):
        self._last_start = now()
        if result[0] == "0":
            (instance,) = result[1:]
            self._own(instance)
            self._assume("pending")
            return self.keep_instance
        if result[1] == "NEED_CHECK_VM_START":
            self._retries += 1  # and it sets no timer: a listing has to wake it
        elif result[1] == "InstanceLimitExceeded":
            self.manager.free_slot(self)
            self.wake(_START_INTERVAL)
        else:
            return self._hold("40/12", result[-1])
        return None

    def seek(self):
        if not self._take_news():
            return None
        if self.ad.instance:
            return self.keep_instance
        return self.leave if self.ad.status == REMOVED else self.make_key

    def keep_instance(self):
        if not self._is_saved("instance"):
            return None
        if self.job.price:
            self.ad.request = self._reason = None
        return self.watch

    def watch(self):
        if self._unwanted:
            return self.stop
        if self._take_news():
            return self.read_news
        return self.complete if self._remote == "terminated" else None

    def read_news(self):
        if self._remote == _MISSING:
            self._remote, self._reason = "terminated", None
        if self._remote in ("running", "shutting-down", "terminated"):
            self.ad.status = RUNNING
        if self._reason and self._reason not in _NORMAL_ENDS:
            return self._hold("43/14", f"The instance ended with {self._reason}.")
        return self.watch

    def complete(self):
        self.ad.status = COMPLETED
        self.manager.world.judge_completion(self.job, self.ad.instance)
        return self.leave

    def stop(self):
        self._assume("cancelling")
        if self.ad.instance:
            self._news = False
            self.job.stopped.add(self.ad.instance)
            result = self._ask("STOP", self.ad.instance)
            if not result:
                return None
            if "InvalidInstanceID.NotFound" in result[-1]:
                self._remote = _MISSING
            elif result[0] != "0":
                return self._hold("42/15", result[-1])
        return self.check_stop

    def check_stop(self):
        if not self._take_news():
            return None
        trusted = self._remote == "shutting-down" and self._on_amazon
        if trusted or self._remote in ("terminated", _MISSING):
            return self.leave if self.ad.status == REMOVED else self.start_afresh
        return self._try_again(self.stop, "42/16")

    def leave(self):
        ad = self.ad
        self.leaves_queue = ad.status in (REMOVED, COMPLETED)
        if self._made_key and (self.leaves_queue or not ad.token):
            if not self._ask("DESTROY_KEYPAIR", ad.key):
                return
            self.manager.world.files.pop(self.job.key_file, None)
        ad.managed, self.done = False, True

    def request_spot(self):
        job, nothing = self.job, [None] * 6
        result = self._ask(
            "START_SPOT", job.image, job.price, self.ad.key, *nothing, self.ad.token, *nothing[:4]
        )
        if not result:
            return None
        if result[0] != "0":
            return self._hold("40/17", result[-1])
        (self.ad.request,) = result[1:]
        self._assume("pending")
        return self.watch_request

    def seek_request(self):
        if not self._take_news():
            return None
        if self._remote != _MISSING:
            self._missed_before = False
            return self.keep_instance if self.ad.instance else self.watch_request
        if self._missed_before:
            return self.leave if self.ad.status == REMOVED else self.request_spot
        self._missed_before = True
        return None

    def watch_request(self):
        has_cause = self._ever_seen if self._unwanted else self._news
        return self.read_request if has_cause else None

    def read_request(self):
        self._news = False
        if self._remote == _MISSING:
            if self._missed_before or self.ad.instance:
                return self._hold("42/19", "The spot request is gone.")
            self._missed_before = True
            self._assume("pending")
            return self.watch_request
        self._missed_before = False
        if self.ad.instance:
            return self.keep_instance
        if self._remote == "active":
            return self.manager.abort(self.job, "an active request has no instance")
        if self._unwanted:
            return self.cancel_request
        if self._remote in ("open", "pending"):
            return self.watch_request
        return self._hold("41/20", f"The spot request is {self._remote}.")

    def cancel_request(self):
        self._assume("cancelling-spot")
        self.job.stopped.add(self.ad.request)
        result = self._ask("STOP_SPOT", self.ad.request)
        if not result:
            return None
        if result[0] != "0":
            return self._hold("42/17", result[-1])
        self._news = False
        return self.check_cancellation

    def check_cancellation(self):
        if not self._take_news():
            return None
        if self.ad.instance:
            self._retries = 0
            return self.keep_instance
        if self._remote != "cancelled":
            return self._try_again(self.cancel_request, "42/18")
        self.ad.request = self._reason = None
        return self.leave
