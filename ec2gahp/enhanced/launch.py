"""The instance that a job gets on a route, as attributes of the routed job."""

import math
import re

from ec2gahp.enhanced.ads import Ad, Value, render
from ec2gahp.enhanced.job import Unrunnable
from ec2gahp.enhanced.routes import Route, Size

MAX_DISK_GIB = 16_384  # of a general-purpose EBS volume
_SPARE_BYTES = 256 * 2**20  # any image has this much free, so a small job needs no larger disk
_MAX_TAGS = 50  # EC2's


def attributes(route: Route, source: Ad, input_bytes: int) -> str:
    """As lines of a ClassAd. The route's own attributes come last, and so win."""
    groups = route.security_group.split(",")
    profile = route.instance_profile
    # The grid manager drops EC2IamProfileName, and with EC2SpotPrice sends no parameters.
    parameters = {
        "IamInstanceProfile.Name": "" if profile.startswith("arn:") else profile,
        **_market(route),
        **_disk(route, source, input_bytes),
        **_tags(route, source),
    }
    parameters = {name: value for name, value in parameters.items() if value}
    own = "".join(f"{name} = {expression}\n" for name, expression in route.attributes.items())
    values: dict[str, Value] = {
        "EC2AmiID": route.ami,
        "EC2InstanceType": ",".join(_fitting_types(route, source)),
        "EC2VpcSubnet": route.subnet,
        "EC2SecurityIDs": ",".join(group for group in groups if group.startswith("sg-")),
        "EC2SecurityGroups": ",".join(group for group in groups if not group.startswith("sg-")),
        "EC2IamProfileArn": profile if profile.startswith("arn:") else "",
        **{f"EC2Param_{name.replace('.', '_')}": value for name, value in parameters.items()},
    }
    names = " ".join([*parameters, Ad(own).string("EC2ParamNames")]).strip()
    given = {name: value for name, value in values.items() if value}
    return render(given) + own + (render({"EC2ParamNames": names}) if names else "")


def _request(source: Ad, name: str) -> int:
    value = source.value(name)
    return max(math.ceil(value), 0) if isinstance(value, int | float) else 0


def _fitting_types(route: Route, source: Ad) -> list[str]:
    wanted = Size(*(_request(source, f"Request{what}") for what in ("Cpus", "Memory", "GPUs")))

    def fits(size: Size) -> bool:
        enough_memory = size.memory_mib >= wanted.memory_mib
        return enough_memory and size.cpus >= wanted.cpus and size.gpus >= wanted.gpus

    # A type whose size EC2 would not tell is taken on trust; `setup` has warned of that.
    if types := [name for name in route.types if fits(route.sizes.get(name, wanted))]:
        return types
    sizes = [route.sizes[name] for name in route.types]
    most = Size(
        max(size.cpus for size in sizes),
        max(size.memory_mib for size in sizes),
        max(size.gpus for size in sizes),
    )
    raise Unrunnable(
        f"no instance type of the route {route.name} has {_described(wanted)}, as the job asks; "
        f"the most on offer is {_described(most)}{', but not in one type' * fits(most)} "
        f"({', '.join(route.types)})"
    )


def _described(size: Size) -> str:
    cpus, gpus = (f"{n} {u}{'s' * (n != 1)}" for n, u in ((size.cpus, "CPU"), (size.gpus, "GPU")))
    return f"{cpus}, {size.memory_mib} MB of memory and {gpus}"


def _market(route: Route) -> dict[str, str]:
    price = "" if route.spot_price == "any" else route.spot_price
    return {
        "InstanceMarketOptions.MarketType": "spot" if route.spot_price else "",
        "InstanceMarketOptions.SpotOptions.MaxPrice": price,
    }


def _disk(route: Route, source: Ad, input_bytes: int) -> dict[str, str]:
    """The image may be nearly full, so what the job needs comes on top of it."""
    needed = _request(source, "RequestDisk") * 1024 + input_bytes
    extra = math.ceil(needed / 2**30) if needed > _SPARE_BYTES else 0
    size = max(route.image_gib + extra, route.disk_size)
    if size > MAX_DISK_GIB:
        raise Unrunnable(
            f"request_disk, the inputs and the image need a disk of {size} GiB; "
            f"the most on offer is {MAX_DISK_GIB} GiB"
        )
    if not route.root_device or size == route.image_gib:
        return {}
    return {
        "BlockDeviceMapping.1.DeviceName": route.root_device,
        "BlockDeviceMapping.1.Ebs.VolumeSize": str(size),
        "BlockDeviceMapping.1.Ebs.DeleteOnTermination": "true",
    }


def _tags(route: Route, source: Ad) -> dict[str, str]:
    """In the launch itself, and on the volumes too, as policies on `aws:RequestTag` demand."""
    tags = {}
    for name in re.findall(r"[^\s,]+", source.string("EC2TagNames")):
        if (value := source.value(f"EC2Tag{name}")) is None:
            raise Unrunnable(f"EC2TagNames lists {name}, but the job has no EC2Tag{name}")
        tags[name] = str(value)
    tags |= route.tags  # a job must not change what the site bills by
    if len(tags) > _MAX_TAGS:
        raise Unrunnable(f"the job and its route have {len(tags)} tags; EC2 allows {_MAX_TAGS}")
    parameters = {}
    for number, resource in enumerate(("instance", "volume") if tags else (), 1):
        parameters[f"TagSpecification.{number}.ResourceType"] = resource
        for place, (key, text) in enumerate(tags.items(), 1):
            parameters[f"TagSpecification.{number}.Tag.{place}.Key"] = key
            parameters[f"TagSpecification.{number}.Tag.{place}.Value"] = text
    return parameters
