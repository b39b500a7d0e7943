"""Behind a proxy that serves it under a path, with no setting of the server's."""

import asyncio
import contextlib
import json
import re
import shutil
import subprocess
import sys

import aiohttp
import pytest
from service_kit import doubling, doubling_graph
from yarl import URL

import aiogpu_client
from serving import TOKEN
from support import twice

PREFIX = "/team/gpu"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture
async def base(server):
    """The URL of a proxy that moves the prefix of each request to a header, and hangs up on one that lacks it."""

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def relay(reader, writer):
        method, found, rest = (await reader.readline()).partition(f" {PREFIX}/".encode())
        if found:
            replies, requests = await asyncio.open_connection("127.0.0.1", server.port)
            only_one = b"" if rest.startswith(b"v1/ws") else b"Connection: close\r\n"
            requests.write(method + b" /" + rest + only_one + f"X-Forwarded-Prefix: {PREFIX}\r\n".encode())
            await asyncio.gather(copy(reader, requests), copy(replies, writer))
        writer.close()

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        yield f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}{PREFIX}"


@pytest.fixture
async def http():
    async with aiohttp.ClientSession(headers=AUTHORIZED) as http:
        yield http


async def test_each_location_leads_to_its_thing(base, http):
    source = {"source": twice.source}
    for method, path, body in (
        ("POST", "/v1/kernels", source),
        ("POST", "/v1/data", {"values": [1]}),
        ("POST", "/v1/jobs?wait=0", doubling(source)),
        ("POST", "/v1/graphs", doubling_graph(source)),
        ("PUT", "/v1/models/prefixed", doubling_graph(source)),
    ):
        async with http.request(method, base + path, json=body) as made:
            location = made.url.join(URL(made.headers["Location"]))
        async with http.get(location.with_query(wait=30)) as found:
            assert found.status == 200
        async with http.delete(base + path if method == "PUT" else location) as deleted:
            assert deleted.ok


@pytest.mark.parametrize(
    ("header", "prefix"),
    [(None, ""), ("/", ""), ("gpu/", "/gpu"), ("/a, /b", "/a/b"), ("//a", "/a"), ("/a%20b/\xe9?", "/a%20b/%E9%3F")],
)
def test_a_location_is_a_path_from_the_root(server, header, prefix):
    made = server.post("/v1/kernels", {"source": twice.source}, headers={"X-Forwarded-Prefix": header})
    assert made.headers["location"] == f"{prefix}/v1/kernels/{made.body['id']}"


@pytest.mark.parametrize("path", ["/", "/docs"])
async def test_the_links_of_a_page_stay_under_the_prefix(base, http, path):
    async with http.get(base + path) as response:
        links = re.findall(r"""(?:src=|href=|url: )["'](?!data:)([^"']+)""", await response.text())
    assert len(links) >= 3
    for link in links:
        async with http.get(response.url.join(URL(link))) as linked:
            assert linked.status == 200


async def test_the_openapi_document_names_the_proxy_as_its_server(base, http):
    async with http.get(f"{base}/openapi.json") as response:
        (server,) = (await response.json())["servers"]
    assert response.url.join(URL(server["url"])) == URL(f"{base}/")


@pytest.mark.host_only
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
async def test_both_pages_reach_the_server_from_a_browser(base):
    async with pytest.importorskip("playwright.async_api").async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = await browser.new_page()
        await page.goto(f"{base}/")
        await page.get_by_label("Token").fill(TOKEN)
        await page.get_by_role("button", name="Connect").click()
        await page.locator(".lane").first.wait_for()
        await page.get_by_role("link", name="API").click()
        await page.get_by_text("/healthz", exact=True).click()
        await page.get_by_role("button", name="Try it out").click()
        async with page.expect_response(f"{base}/healthz") as response:
            await page.get_by_role("button", name="Execute").click()
        assert (await response.value).status == 200
        await browser.close()


async def test_the_python_client_and_the_command_line(base, monkeypatch):
    async with aiogpu_client.connect(f"{base}/", TOKEN) as client:
        assert await client.submit("echo", 1) == (1,)
    monkeypatch.setenv("AIOGPU_TOKEN", TOKEN)
    command = [sys.executable, "-m", "aiogpu_service", "status", "--url", base, "--json"]
    assert json.loads(await asyncio.to_thread(subprocess.check_output, command))["ready"]
