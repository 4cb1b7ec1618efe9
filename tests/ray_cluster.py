"""Ray, for tests and benchmarks."""

import contextlib
import secrets
import select
import socket

import pytest

# A process keeps the first token that Ray reads, so a later cluster, in another home, must be given the same one.
TOKEN = secrets.token_hex(32)


@contextlib.contextmanager
def local_cluster(home, store_bytes=100 << 20):
    """A cluster of this machine alone, on loopback, that reports to nobody."""
    # Even with usage statistics off, Ray asks the clouds' metadata services where it runs, unless this file says so.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as proxy:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_AUTH_TOKEN", TOKEN)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # onnxruntime, in each worker, would otherwise upload events to its makers.
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        # A request to another host would end at this socket, which answers nothing.
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            patch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            patch.setenv(name, "127.0.0.1,localhost")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        import ray

        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "the cluster would listen beyond loopback"
        ray.init(
            address="local",
            num_cpus=3,
            include_dashboard=False,
            object_store_memory=store_bytes,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
        )
        try:
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            yield ray
        finally:
            ray.shutdown()
        if select.select([proxy], [], [], 0)[0]:
            with proxy.accept()[0] as connection:
                connection.settimeout(5)
                pytest.fail(f"the cluster tried to reach another host: {connection.recv(200)!r}")
