"""Hugging Face names, through the hub's own client, from a server on this machine that counts its requests."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

import onnxdrop
from tests.card.folders import CLASSIFIER, IDS, text_model, with_vocabulary, write

COMMIT = "1" * 40


@pytest.fixture
def hub(tmp_path):
    served, requests = tmp_path / "served", []
    model = text_model(with_vocabulary(write(served / "some/net", config=CLASSIFIER)) / "onnx")
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights.bin", size_threshold=0)
    for unneeded in ("some/net/onnx/model_fp16.onnx", "some/net/model.safetensors", "some/torch/model.safetensors"):
        (write((served / unneeded).parent) / Path(unneeded).name).write_text("not fetched")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")
            path = served.joinpath(*parts[1:3], *parts[5:])
            if len(parts) < 5 or not path.exists():
                return self.send_error(404)
            files = [each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file()]
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
            body = path.read_bytes() if path.is_file() else json.dumps(listing).encode()
            self.send_response(200)
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            return self.wfile.write(body * (self.command == "GET"))

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    def run(*arguments, **variables):
        requests.clear()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        others = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment = others | own | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"} | variables
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (tmp_path / "texts.txt").write_text("good film\nbad film\n")
        yield SimpleNamespace(run=run, requests=requests, home=tmp_path / "home", folder=served / "some/net")
        server.shutdown()


COMMAND = ("-m", "onnxdrop.cli")
INFER = (*COMMAND, "mc-infer", "some/net", "texts.txt", "--seed", "0", "--json")


def test_a_name_fetches_what_is_needed_once_and_gives_what_its_folder_gives(hub, tmp_path):
    first = hub.run(*INFER)
    assert first.returncode == 0, first.stderr
    rows = onnxdrop.infer(hub.folder, tmp_path / "texts.txt").rows
    assert [row["out.label"] for row in json.loads(first.stdout)["rows"]] == [row["out.label"] for row in rows]
    fetched = {path.name for path in hub.home.glob(f"hub/*/snapshots/{COMMIT}/**/*.*")}
    assert fetched == {"config.json", "vocab.txt", "model.onnx", "weights.bin"}

    again = hub.run(*INFER)
    assert (again.stdout, again.stderr, hub.requests) == (first.stdout, "", [])
    before = set(hub.home.rglob("*"))
    assert hub.run(*COMMAND, "strip", "some/net").returncode == 0
    assert (set(hub.home.rglob("*")), hub.requests) == (before, [])

    # As on a machine to which only the hub's own cache was copied.
    shutil.rmtree(hub.home / "assets")
    assert (hub.run(*INFER, HF_HUB_OFFLINE="1").stdout, hub.requests) == (first.stdout, [])
    shutil.rmtree(hub.home)
    assert onnxdrop.infer(tmp_path / "net.stripped.onnx", IDS).rows


def test_a_pickled_sampler_reads_texts_where_the_cache_is_another(hub):
    keep = "import onnxdrop, pickle; pickle.dump(onnxdrop.MonteCarlo('some/whole'), open('mc', 'wb'))"
    use = "import onnxdrop, pickle; print(onnxdrop.infer(pickle.load(open('mc', 'rb')), 'texts.txt').rows[0]['text'])"
    text_model(with_vocabulary(write(hub.folder.with_name("whole"), config=CLASSIFIER)))
    assert hub.run("-c", keep).returncode == 0
    shutil.rmtree(hub.home)
    found = hub.run("-c", use, HF_HOME=f"{hub.home}2")
    assert found.stdout == "good film\n", found.stderr


@pytest.mark.parametrize(
    ("name", "variables", "message"),
    [
        ("some/torch", {}, "holds no ONNX file. Export the model first"),
        ("some/nte", {}, "no file or folder here, and Hugging Face has no such model"),
        ("some/net:model.onnx", {}, "onnx/model_fp16.onnx"),
        ("some/net", {"HF_HUB_OFFLINE": "1"}, "run once with a connection"),
    ],
)
def test_what_cannot_be_fetched_is_told_with_the_way_out(hub, name, variables, message):
    found = hub.run(*COMMAND, "inspect", name, **variables)
    assert (found.returncode, message in found.stderr, found.stderr.count("\n")) == (1, True, 1), found.stderr
