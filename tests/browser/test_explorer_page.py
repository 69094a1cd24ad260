"""The explorer in headless Firefox. A test fails if its page logs an error or makes a request."""

import os
import socket
from dataclasses import replace

import pytest
import toy
from playwright.sync_api import expect, sync_playwright
from provided import provided

import popcorn
from popcorn.bench.cli import main
from popcorn.evidence.record import Timing
from popcorn.evidence.store import local_store

OFFLINE = {"network.dns.disabled": True}
LOG_REFUSALS = "addEventListener('securitypolicyviolation', event => console.error('refused', event.blockedURI))"
HOSTILE = "</script><script>alarm=1</script><img src=x onerror=alarm=1><!-- \"'` \u2028\u2029 $data ${alarm=1} &amp;"
H200 = {"device": "NVIDIA H200", "model": "NVIDIA H200", "arch": "sm_90"}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    prefix = provided("firefox")
    variables = os.environ | {"LD_LIBRARY_PATH": f"{prefix}/lib"}
    with sync_playwright() as playwright:
        yield playwright.firefox.launch(
            channel="moz-firefox", executable_path=f"{prefix}/bin/firefox", env=variables, firefox_user_prefs=OFFLINE
        )


@pytest.fixture
def complaints():
    yield (heard := [])
    assert heard == []


@pytest.fixture
def page(browser, complaints):
    page = browser.new_page(offline=True)
    page.set_default_timeout(30_000)
    page.add_init_script(LOG_REFUSALS)
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.on("console", lambda message: complaints.append(message.text) if message.type == "error" else None)
    page.on("request", lambda request: complaints.append(request.url))
    yield page
    page.close()


@pytest.fixture
def visit(page, tmp_path):
    def visit(*ops, fragment=""):
        file = tmp_path / "page.html"
        assert main(["view", *ops, "--out", str(file)]) == 0 and file.stat().st_size < 10e6
        page.goto(f"{file.as_uri()}#{fragment}")
        page.wait_for_selector("h1")
        return page

    return visit


def test_errors_requests_and_refused_requests_are_all_heard(page, complaints, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        here = f"http://127.0.0.1:{closed.getsockname()[1]}"
        (file := tmp_path / "bad.html").write_text(f"""
            <meta http-equiv="Content-Security-Policy" content="connect-src 'none'"><img src="{here}/image">
            <script>fetch("{here}/data").catch(() => 0); console.error("logged"); throw Error("thrown")</script>""")
        page.goto(file.as_uri())
        wanted = {f"{here}/image", f"refused {here}/data", "logged", "thrown"}
        for _ in range(300):
            if wanted <= set(complaints):
                break
            page.wait_for_timeout(100)
    assert wanted <= set(complaints)
    complaints.clear()


def plotted(page, where):
    script = "c => Chart.getChart(c).data.datasets.map(d => [d.label, d.data.map(p => [p.x, p.y])])"
    return dict(page.locator(f"{where} canvas").evaluate(script))


def test_the_shipped_evidence_is_searchable_and_an_op_has_its_own_link(visit):
    page = visit()
    expect(page.locator("#ops .name")).to_have_text(list(popcorn.KERNELS))
    page.fill("#search", "no such op")
    expect(page.locator("#ops")).to_have_text("No op matches.")
    page.fill("#search", "LOSS linear_cross")
    page.press("#search", "Enter")
    expect(page.locator("h1")).to_have_text("linear_cross_entropy loss")
    assert page.url.endswith("#op=linear_cross_entropy")

    page.set_viewport_size({"width": 360, "height": 700})
    page.reload()
    spec = popcorn.KERNELS["linear_cross_entropy"].spec
    expect(page.locator(".definition code")).to_have_text([spec.describe(), spec.formula])
    assert {"torch", "popcorn", "floor"} <= plotted(page, ".time").keys()
    assert {"torch", "popcorn"} <= plotted(page, ".memory").keys()
    roofline = plotted(page, "#roofline")
    peak = max(rate for _, rate in roofline["roof"])
    assert peak / 2 < max(rate for _, rate in roofline["popcorn"]) < peak
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_charts_regions_and_problems_follow_the_records_and_the_filters(visit):
    op = toy.new_op("mine", "cheat", "old")
    times = {(2, "torch"): 10, (2, "mine"): 20, (2, "cheat"): 1, (64, "torch"): 90, (64, "mine"): 30}
    timed = [
        toy.record(op, impl, rows, us=Timing(5.0, 0, us, 0, 100 * us, 0), place=H200)
        for (rows, impl), us in times.items()
    ]
    stale = toy.record(op, "old", place=H200)
    toy.store(
        op,
        *timed,
        replace(stale, fingerprints=stale.fingerprints._replace(judge=0)),
        toy.record(op, "cheat", status="fail", breach=True, grad=True, dtype="float16", place=H200),
        toy.record(op, "torch", us=7),
    )
    page = visit("scale", fragment="op=scale")
    times = plotted(page, ".time")
    assert (times["torch"], times["mine"]) == ([[2, 10], [64, 90]], [[2, 20], [64, 30]])
    assert plotted(page, ".memory")["mine"] == [[2, 2000], [64, 3000]]
    assert plotted(page, "#roofline")["mine"][0] == [1280, 1280 / 20]
    expect(page.locator("a.sweep").first.locator(".region")).to_have_text(["torch", "mine 3.0×"])
    expect(page.locator("#failed .reason")).to_have_text("breach of contract: the reason")
    expect(page.locator("#stale .reason")).to_have_text("the judge changed")
    expect(page.locator("#unmeasured summary", has_text="mine").locator(".reason")).to_have_text("no record")
    page.click("#failed summary")
    expect(page.locator("#failed tbody")).to_contain_text("fp16 · forward + backward")

    page.select_option("#grad", "forward")
    expect(page.locator(".notice")).to_contain_text("The filters hide 1 failed case")
    expect(page.locator("#failed")).to_have_count(0)
    page.select_option("#dtype", "bf16")
    expect(page.locator(".notice").last).to_contain_text("No records on NVIDIA H200")
    expect(page.locator("canvas")).to_have_count(0)
    page.go_back()
    expect(page.locator("#dtype")).to_have_value("")
    page.select_option("#device", index=1)
    expect(page.locator("#roofline")).to_contain_text("this device's own records")
    assert plotted(page, ".time")["torch"] == [[8, 7]]


def test_text_from_records_and_from_the_address_stays_text(visit):
    op = toy.new_op("mine")
    place = dict.fromkeys(("device", "model", "arch", "torch"), HOSTILE)
    timed = replace(toy.record(op, "mine", us=5, place=place), impl=HOSTILE, library=HOSTILE)
    failed = replace(timed, status="fail", timing=None, reason=HOSTILE, kind=f"x:float{HOSTILE} grad")
    odd = replace(timed, impl="__proto__", case=timed.case._replace(dims={HOSTILE: 3}))
    local_store().append([timed, failed, odd, replace(timed, op="<b onclick=alarm=1>")])
    page = visit("scale", "<b onclick=alarm=1>", fragment="op=<i>gone</i>&dtype=<i>")
    assert page.text_content("h1") == HOSTILE
    assert page.text_content(".notice") == "This page has no op named <i>gone</i>."
    page.click("#ops a >> nth=1")
    expect(page.locator("h1")).to_have_text("<b onclick=alarm=1> yours")
    page.click("#ops a >> nth=0")
    page.click("#failed summary")
    page.click("#sizes summary")
    expect(page.locator("#failed table, #sizes table")).to_have_count(2)
    assert page.text_content("#failed .reason") == f"wrong result: {HOSTILE}"
    assert {HOSTILE, "__proto__"} <= set(page.locator(".tile .impl").all_text_contents())
    assert page.locator("img, b, i, main script").count() == 0 and page.evaluate("typeof alarm") == "undefined"
