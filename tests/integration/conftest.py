import pytest


@pytest.fixture
def s3(monkeypatch):
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "a-test-key-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-test-secret")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    files = fsspec.filesystem("s3", skip_instance_cache=True)
    files.mkdir("bucket")
    yield files
    files.rm("bucket", recursive=True)  # the next server would still hold it
    server.stop()
