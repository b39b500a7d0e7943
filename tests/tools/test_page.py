"""The live page, in Chromium."""

import json
import shutil

import pytest

from support import twice

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)>"
PORT = {"shape": 1, "dtype": "float32"}
STEP = {"kernel": {"source": twice.source}, "args": [{"port": "x"}, {"port": "y"}, 1], "threads": 1}
GRAPH = {"inputs": {"x": PORT}, "outputs": {"y": PORT}, "steps": [STEP]}

pytestmark = [pytest.mark.host_only, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]


@pytest.fixture
def page(server):
    """Each test also shows that the page raises nothing, and asks for nothing from elsewhere."""
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]).new_page()
        urls, errors = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "401" in message.text or errors.append(message.text))
        page.goto(server.url)
        yield page
        assert errors == []
        assert all(url.startswith(server.url) and server.token not in url for url in urls)


def log_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Connect").click()


def test_it_asks_for_the_token_and_shows_names_as_text(server, page):
    log_in(page, "wrong")
    page.get_by_text("That is not the server's token.").wait_for()
    assert page.locator("main").is_hidden()
    log_in(page, server.token)
    page.locator(".lane").first.wait_for()
    server.post("/v1/jobs", {"function": "nap", "args": [0.01], "name": MARKUP})
    server.post("/v1/jobs", {"function": "fail", "name": MARKUP})
    page.locator("#legend").get_by_text(MARKUP).wait_for()
    page.locator("#errors tr", has_text=MARKUP).get_by_text("on purpose").wait_for()
    of_functions = page.locator(".lane", has_text="device 0 function").count()
    assert of_functions >= 2
    assert (page.locator(".lane").count() - of_functions, page.locator("img").count()) == (7, 0)
    page.reload()
    page.get_by_text("Pinned on the host").wait_for()
    with page.expect_download() as download:
        page.get_by_role("button", name="Record a trace").click()
    assert "traceEvents" in json.loads(download.value.path().read_text())


def test_the_button_tears_a_resident_down(server, page):
    graph = server.create("graphs", GRAPH)
    server.call("PUT", "/v1/models/shown", GRAPH)
    log_in(page, server.token)
    page.on("dialog", lambda dialog: dialog.accept())
    for name, path in ((graph[:8], f"/v1/graphs/{graph}"), ("shown", "/v2/models/shown")):
        row = page.locator("#residents tr", has_text=name)
        row.get_by_role("button", name="Tear down").click()
        row.wait_for(state="detached")
        assert server.get(path).status == 404
