-- A ledger in format 1. Every release must open it: never change this file.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE records (
        account TEXT NOT NULL, name TEXT NOT NULL, kind TEXT NOT NULL, facts TEXT NOT NULL,
        revision INTEGER NOT NULL, PRIMARY KEY (account, name));
INSERT INTO "records" VALUES('["https://ec2.example/", "/keys/a", "/keys/s"]','"launch job-1"','launch','{"token": "job-1", "call_token": "batch-1", "launcher": "@submit.example:/var/spool/condor", "began": 900.0, "spot": false, "generation": 0, "index": 3, "sibling": 0, "type": "t3.micro", "key": null, "key_is_unique": false, "request": null, "instance": null, "state": "pending", "doubt_until": 1300.0, "ended": null, "changed": 1000.0}',1);
INSERT INTO "records" VALUES('["https://ec2.example/", "/keys/a", "/keys/s"]','"spot job-2"','launch','{"token": "job-2", "call_token": "job-2-1", "launcher": "@submit.example:/var/spool/condor", "began": 900.0, "spot": true, "generation": 1, "index": null, "sibling": 0, "type": null, "key": null, "key_is_unique": false, "request": "sir-1", "instance": "i-2", "state": "running", "doubt_until": null, "ended": null, "changed": 1000.0}',1);
INSERT INTO "records" VALUES('["https://ec2.example/", "/keys/a", "/keys/s"]','"stop i-2"','stop','{"id": "i-2", "began": 950.0, "spot": false, "refused": false, "called_off": false, "state": null, "shown": false, "told": false, "ended": null, "changed": 1000.0}',1);
INSERT INTO "records" VALUES('["https://ec2.example/", "/keys/a", "/keys/s"]','"key key 1"','key pair','{"key": "key 1", "began": 950.0, "ended": null, "changed": 1000.0}',1);
CREATE TABLE revision (latest INTEGER NOT NULL);
INSERT INTO "revision" VALUES(1);
CREATE INDEX by_revision ON records (revision);
COMMIT;
