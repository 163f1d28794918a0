"""Hand an EC2 call to its handler, or to moto."""

import re
from collections.abc import Callable

from ec2gahp.sandbox.backend import Backend
from ec2gahp.sandbox.ec2 import fleets, instances, keypairs, spot, tags
from ec2gahp.sandbox.ec2.cloud import Cloud
from ec2gahp.sandbox.ec2.quotas import Quotas
from ec2gahp.sandbox.ec2.request import Document, Request, numbered_from_one
from ec2gahp.sandbox.faults import Faults
from ec2gahp.sandbox.messages import Call, Refusal, Reply, to_xml, xml_reply

_NAMESPACE = "http://ec2.amazonaws.com/doc/2016-11-15/"
_HANDLERS: dict[str, Callable[[Request], Document]] = {
    handler.__name__.title().replace("_", ""): handler
    for handler in (
        instances.run_instances,
        instances.describe_instances,
        instances.terminate_instances,
        instances.stop_instances,
        instances.start_instances,
        instances.modify_instance_attribute,
        instances.describe_instance_attribute,
        spot.request_spot_instances,
        spot.describe_spot_instance_requests,
        spot.cancel_spot_instance_requests,
        fleets.request_spot_fleet,
        fleets.describe_spot_fleet_requests,
        fleets.describe_spot_fleet_instances,
        fleets.cancel_spot_fleet_requests,
        keypairs.create_key_pair,
        keypairs.describe_key_pairs,
        keypairs.delete_key_pair,
        tags.create_tags,
        tags.delete_tags,
    )
}


class Ec2:
    def __init__(self, cloud: Cloud, backend: Backend) -> None:
        self._cloud = cloud
        self._backend = backend
        self._quotas = Quotas()
        self._twins: set[str] = set()

    def answer(self, call: Call, faults: Faults) -> Reply:
        request = Request(call, numbered_from_one(call.params), self._cloud, self._backend, faults)
        if not re.fullmatch(r"[A-Za-z0-9]+", call.action):
            raise Refusal("InvalidAction", f"The action '{call.action}' is not valid.")
        with self._cloud.lock:
            if request.fault("quotas"):
                self._quotas.charge(call.action, request.query)
            if request.query.flag("DryRun"):
                message = "Request would have succeeded, but DryRun flag is set."
                raise Refusal("DryRunOperation", message, 412)
            document = _HANDLERS[call.action](request) if _is_ours(request) else None
        if document is None:
            return self._ask_moto(request)
        root = f"{call.action}Response"
        content = to_xml({"requestId": call.request_id, **document})
        return xml_reply(f'<{root} xmlns="{_NAMESPACE}">{content}</{root}>')

    def _ask_moto(self, request: Request) -> Reply:
        self._update_twins(request)
        reply = self._backend.forward_query(request.call, request.query)
        assert isinstance(reply.body, bytes)
        text = re.sub(r"^<\?xml.*?\?>\s*", "", reply.body.decode())
        text = re.sub(r"(?i)(?<=<requestId>)[^<]*", request.call.request_id, text, count=1)
        return xml_reply(text, reply.status)

    def _update_twins(self, request: Request) -> None:
        """moto attaches volumes and addresses to a twin of the instance, made when needed."""
        instance = instances.named_instance(request) if "InstanceId" in request.query else None
        if instance and instance.state == "terminated":
            raise Refusal("IncorrectInstanceState", f"The instance '{instance.id}' is terminated.")
        with self._backend.models("ec2") as ec2:
            if instance and instance.id not in self._twins:
                reservation = ec2.run_instances(
                    instance.image,
                    1,
                    None,
                    [],
                    instance_type=instance.type,
                    is_instance_type_default=True,
                    region_name=ec2.region_name,
                    subnet_id=instance.subnet,
                )
                reservation.instances[0].id = instance.id
                self._twins.add(instance.id)
            for id in [id for id in self._twins if self._cloud.instances[id].state == "terminated"]:
                ec2.terminate_instances([id])
                self._twins.remove(id)


def _is_ours(request: Request) -> bool:
    ids = request.query.strings("ResourceId")
    motos = ("vol-", "sg-", "subnet-", "vpc-", "eipalloc-", "eni-", "snap-", "ami-")
    return request.call.action in _HANDLERS and not (ids and ids[0].startswith(motos))
