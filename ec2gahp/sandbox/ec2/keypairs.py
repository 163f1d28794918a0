"""Key pairs. The private half is kept, so that a test can tell which saved key is the live one."""

import hashlib

from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from ec2gahp.sandbox.ec2 import listing
from ec2gahp.sandbox.ec2.cloud import KeyPair, new_id
from ec2gahp.sandbox.ec2.request import Document, Request, invalid, timestamp
from ec2gahp.sandbox.ec2.tags import specified_tags, tag_set
from ec2gahp.sandbox.messages import Refusal

MAX_NAME = 255

_FILTERS = {"key-name": "id", "key-pair-id": "pair_id", "fingerprint": "fingerprint"}


def create_key_pair(request: Request) -> Document:
    name = request.query.required("KeyName")
    if len(name) > MAX_NAME or not name.isascii():
        raise invalid("KeyName", name, f"It takes up to {MAX_NAME} ASCII characters.")
    if name in request.cloud.key_pairs:
        raise Refusal("InvalidKeyPair.Duplicate", f"The keypair '{name}' already exists.")
    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
    der = key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption())
    pair = KeyPair(
        id=name,
        pair_id=new_id("key"),
        material=pem.decode().strip(),
        fingerprint=hashlib.sha1(der, usedforsecurity=False).digest().hex(":"),
        tags=specified_tags(request.query, "key-pair"),
    )
    return _item(request.cloud.key_pairs.put(pair)) | {"keyMaterial": pair.material}


def describe_key_pairs(request: Request) -> Document:
    pairs = listing.select(request, request.cloud.key_pairs, "KeyName", _FILTERS)
    return {"keySet": [_item(pair) | {"createTime": timestamp(pair.created)} for pair in pairs]}


def delete_key_pair(request: Request) -> Document:
    table, pair_id = request.cloud.key_pairs, request.query.get("KeyPairId")
    if pair_id:
        table.remove(next((pair.id for pair in table.all() if pair.pair_id == pair_id), ""))
    else:
        table.remove(request.query.required("KeyName"))
    return {"return": True}


def _item(pair: KeyPair) -> Document:
    return {
        "keyName": pair.id,
        "keyPairId": pair.pair_id,
        "keyFingerprint": pair.fingerprint,
        "tagSet": tag_set(pair),
    }
