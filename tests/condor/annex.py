"""The real condor_annex, set up to use the sandbox."""

import json
import re

from ec2gahp.sandbox import IMAGE

CHECK = "HTCondorAnnex-CheckConnectivity"


class Annex:
    def __init__(self, pool, box):
        self.pool, self.box = pool, box
        self.folder = pool.home / "annex"
        pool.run("mkdir", self.folder)
        services = ("EC2", "CWE", "LAMBDA", "S3", "CF")
        pool.start(
            *(f"ANNEX_DEFAULT_{service}_URL = {box.url}" for service in services),
            ANNEX_DEFAULT_AWS_REGION="",  # or it replaces the URLs with AWS's
            ANNEX_DEFAULT_ACCESS_KEY_FILE=pool.access_key_file,
            ANNEX_DEFAULT_SECRET_KEY_FILE=pool.secret_key_file,
            ANNEX_DEFAULT_ODI_IMAGE_ID=IMAGE,
            USER_CONFIG_FILE=self.folder / "user_config",
            SEC_PASSWORD_FILE=pool.write("password", "made-up"),
        )

    def run(self, *arguments):
        done = self.pool.run("condor_annex", *arguments, check=False)
        return done.stdout + done.stderr

    def set_up(self, *more):
        # Without key files it asks the metadata service, and it ignores ANNEX_DEFAULT_CF_URL.
        keys = self.pool.access_key_file, self.pool.secret_key_file
        return self.run("-setup", *keys, self.box.url, *more)

    def check_setup(self):
        """Only -setup takes CloudFormation's URL; of two commands, the last one runs."""
        return self.set_up("-check-setup")

    def let_aws_find_the_collector(self):
        """The real function reads the collector's id; a failed check names the one it wanted."""
        said = self.launch("probe", "-count", 1)
        wanted = re.search(r"wrong collector \(sandbox vs (\w+)\)", said)
        assert wanted, said
        self.box.script_function(CHECK, json.dumps({"success": "1", "result": wanted[1]}))

    def launch(self, name, *arguments):
        return self.run("-annex-name", name, "-yes", *arguments)

    def launch_fleet(self, name, slots):
        volume = {"SnapshotId": "snap-1", "VolumeSize": 8, "VolumeType": "gp2"}
        device = {"DeviceName": "/dev/xvda", "Ebs": volume | {"DeleteOnTermination": True}}
        config = {
            "IamFleetRole": "arn:aws:iam::123456789012:role/fleet",
            "SpotPrice": "0.1",
            "LaunchSpecifications": [
                {"ImageId": IMAGE, "InstanceType": "m4.large", "BlockDeviceMappings": [device]},
                {"ImageId": IMAGE, "InstanceType": "m5.large"},
            ],
        }
        for specification in config["LaunchSpecifications"]:
            specification["IamInstanceProfile"] = {"Arn": self.knob("ODI_INSTANCE_PROFILE_ARN")}
        path = self.pool.write("fleet.json", json.dumps(config))
        more = ("-tag", "my", "a b", "-aws-user-data", "x y" * 50)
        return self.launch(name, "-slots", slots, "-aws-spot-fleet-config-file", path, *more)

    def knob(self, name):
        return self.pool.run("condor_config_val", f"ANNEX_DEFAULT_{name}").stdout.strip()

    def members(self, name):
        return [i for i in self.box.instances() if i.tags["htcondor:AnnexName"] == name]

    def leases(self):
        """Each rule's name, with the inputs of its targets."""
        events = self.box.client("events")
        names = [rule["Name"] for rule in events.list_rules()["Rules"]]
        targets = {name: events.list_targets_by_rule(Rule=name)["Targets"] for name in names}
        return {name: [json.loads(each["Input"]) for each in targets[name]] for name in names}
