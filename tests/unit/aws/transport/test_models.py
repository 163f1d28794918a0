import re
from pathlib import Path

from botocore.loaders import Loader

import ec2gahp
from ec2gahp.aws.transport import models


def test_the_model_of_ec2_holds_the_operations_that_the_source_names():
    whole = Loader().load_service_model("ec2", "service-2")
    lean = models.LeanLoader().load_service_model("ec2", "service-2")
    package = Path(ec2gahp.__file__).parent
    sources = set(package.rglob("*.py")) - {*package.glob("sandbox/**/*"), Path(models.__file__)}
    words = {word for path in sources for word in re.findall(r'"(\w+)"', path.read_text())}
    assert words & set(whole["operations"]) <= set(lean["operations"]), "add to EC2_OPERATIONS"
    assert (lean["metadata"], lean["shapes"]) == (whole["metadata"], {})
    assert len(lean["operations"]) == len(models.EC2_OPERATIONS)
