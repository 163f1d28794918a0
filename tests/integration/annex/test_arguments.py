async def test_an_argument_that_cannot_be_sent_is_the_users_fault_and_not_a_bug(gahp, box):
    requests = [
        ("S3_UPLOAD", {"bucket": "annex", "key": "\udcff", "path": __file__}),
        ("S3_UPLOAD", {"bucket": "a/b c", "key": "key", "path": __file__}),
        ("S3_UPLOAD", {"bucket": "arn:aws:s3:::b", "key": "key", "path": __file__}),
        ("AWS_GET_FUNCTION", {"function": "\udcff"}),
        ("CF_DESCRIBE_STACKS", {"name": "\udcff"}),
    ]
    for command, arguments in requests:
        code, message = await gahp.failed(command, **arguments)
        assert code == "E_INVALID_ARGUMENT", (arguments, message)
    assert box.calls == []
