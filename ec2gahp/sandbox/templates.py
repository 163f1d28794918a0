"""Templates with the parameters and outputs that condor_annex expects of its own four."""

from typing import Any

CHECK_CONNECTIVITY = "HTCondorAnnex-CheckConnectivity"

_Json = dict[str, Any]
_BUCKET_PARAMETER = {"S3BucketName": {"Type": "String", "Default": ""}}


def _resource(type: str, **properties: Any) -> _Json:
    return {"Type": f"AWS::{type}", "Properties": properties}


def _role(service: str) -> _Json:
    trust = {"Effect": "Allow", "Principal": {"Service": service}, "Action": "sts:AssumeRole"}
    policy = {"Version": "2012-10-17", "Statement": [trust]}
    return _resource("IAM::Role", AssumeRolePolicyDocument=policy, Path="/")


def _function(name: str) -> _Json:
    return _resource(
        "Lambda::Function",
        FunctionName=name,
        Code={"ZipFile": "def handler(event, context): pass"},
        Handler="index.handler",
        Runtime="python3.12",
        Role=_arn("Role"),
    )


def _arn(resource: str) -> _Json:
    return {"Fn::GetAtt": [resource, "Arn"]}


def _template(resources: _Json, **outputs: _Json) -> _Json:
    return {
        "Parameters": _BUCKET_PARAMETER,
        "Resources": resources,
        "Outputs": {name: {"Value": value} for name, value in outputs.items()},
    }


TEMPLATES = {
    "bucket": _template(
        {"Bucket": _resource("S3::Bucket", BucketName="annexcfg")}, S3BucketName={"Ref": "Bucket"}
    ),
    "template": _template(
        {
            "Role": _role("lambda.amazonaws.com"),
            "Odi": _function("odi"),
            "Sfr": _function("sfr"),
            "Check": _function(CHECK_CONNECTIVITY),
        },
        odiLeaseFunctionARN=_arn("Odi"),
        sfrLeaseFunctionARN=_arn("Sfr"),
    ),
    "role": _template(
        {
            "Role": _role("ec2.amazonaws.com"),
            "Profile": _resource(
                "IAM::InstanceProfile", InstanceProfileName="p", Path="/", Roles=[{"Ref": "Role"}]
            ),
        },
        InstanceProfileARN=_arn("Profile"),
    ),
    "security-group": _template(
        {"Group": _resource("EC2::SecurityGroup", GroupDescription="HTCondor annex")},
        SecurityGroupID={"Fn::GetAtt": ["Group", "GroupId"]},
    ),
}
