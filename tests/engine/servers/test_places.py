"""Servers in a container, behind an untrusted certificate, and a real scrape of vLLM 0.32."""

import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from llmtop.engine.adapters import vllm
from llmtop.engine.analysis.report import build_report
from llmtop.engine.records.header import Source
from llmtop.engine.records.readings import Reading, ServerCounters
from llmtop.engine.records.recording import Recording
from llmtop.engine.servers.headers import server_header
from llmtop.engine.servers.http import Client, Unreachable, base_url
from llmtop.engine.servers.metrics import CounterGrowth, parse_metrics
from scripts.random_models import Spec, write_model
from tests.helpers import run_json
from tests.programs import llama_server

SCRAPE = Path(__file__).parents[2] / "data" / "vllm-0.32.prom"


def test_vllms_histograms_fill_the_ledger_and_name_a_preemption():
    growth = CounterGrowth(vllm.METRICS, starts_from_zero=True)
    growth.add(parse_metrics(SCRAPE.read_bytes(), vllm.METRICS).counters)
    reading = Reading(at_ns=10**9, since_ns=10**9, server=ServerCounters(counted=growth.take()))
    header = server_header(Source(kind="server", program="vLLM"), "vLLM", ["server"])
    report = build_report(Recording(header, [], readings=[reading]))
    assert (report.waits.queue_s, report.waits.decode_s) == pytest.approx((12.22, 58.96), abs=0.01)
    assert report.serving.tpot_ms.mean == pytest.approx(58960 / 687, abs=0.01)  # by vLLM's own count of gaps
    assert [finding.name for finding in report.findings] == ["kv_preemption"]


def test_a_model_is_read_through_its_servers_own_root(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("This needs the right to make a mount namespace.")
    for place, layers in (("host", 1), ("container", 3)):
        (tmp_path / place).mkdir()
        write_model(tmp_path / place / "model.gguf", Spec(layers=layers))
    script = f'mount --bind {tmp_path / "container"} {tmp_path / "host"} && exec "$@"'
    with llama_server(
        tmp_path / "host" / "model.gguf", prefix=("unshare", "--mount", "sh", "-c", script, "sh")
    ) as server:
        assert run_json("attach", server.url, "--duration", 2)["model"]["layers"] == 3


@pytest.mark.skipif(not shutil.which("openssl"), reason="This needs openssl.")
def test_an_untrusted_certificate_is_named_and_its_remedy_works(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([*command, "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"https://127.0.0.1:{server.server_port}"
        try:
            with pytest.raises(Unreachable, match=r"is not trusted.*SSL_CERT_FILE"):
                Client(url).get("/")
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            assert Client(url).get("/").status == 501
        finally:
            server.shutdown()


def test_a_prefix_before_v1_is_kept():
    assert base_url("http://box/api/v1/chat/completions") == "http://box/api"
    assert base_url("http://box:11434/api") == "http://box:11434"
