"""The explorer in headless Firefox. A test fails if its page logs an error or makes a request."""

import os
import re
import socket
from dataclasses import replace

import pytest
import toy
from playwright.sync_api import expect, sync_playwright
from provided import provided

import popcorn
from popcorn.bench.cli import main
from popcorn.evidence.record import FAILURES, Timing
from popcorn.evidence.store import local_store, shipped_store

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


@pytest.fixture(scope="module")
def shipped_page(tmp_path_factory):
    file = tmp_path_factory.mktemp("shipped") / "page.html"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POPCORN_CACHE_DIR", str(file.parent / "cache"))
        patch.delenv("POPCORN_SKIP_REPORTS", raising=False)
        # Whether today's records are fresh is for the release to check.
        patch.setattr("popcorn.implementations.definition.OpDefinition.staleness", lambda *args: None)
        assert main(["view", "--out", str(file)]) == 0 and file.stat().st_size < 10e6
    return file.as_uri()


@pytest.fixture
def shipped(page, shipped_page):
    def shipped(fragment="", width=1280):
        page.set_viewport_size({"width": width, "height": 700})
        page.goto(f"{shipped_page}#{fragment}")
        page.wait_for_selector("h1")
        return page

    return shipped


def search(page, text):
    page.focus("#search")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type(text)
    expect(page.locator("#search")).to_have_value(text)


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


def test_the_shipped_evidence_is_searchable_and_an_op_has_its_own_link(shipped):
    page = shipped()
    expect(page.locator("#ops .name")).to_have_text(list(popcorn.KERNELS))
    search(page, "zzz")
    expect(page.locator("#ops")).to_have_text("No op matches.")
    for text, best in {"rms_norm": "rms_norm", "RMSNorm": "rms_norm", "flash": "attn", "gla": "gla"}.items():
        search(page, text)
        expect(page.locator("#ops .name").first).to_have_text(best)

    search(page, "liger")
    failed = [entry.impl for entry in shipped_store().entries("cross_entropy") if entry.status in FAILURES]
    assert 0 < failed.count("liger") < len(failed)
    for row in ("#op-cross_entropy", "tr:has(#row-cross_entropy)"):
        expect(page.locator(f"{row} .badge.failed")).to_have_text(f"{failed.count('liger')} failed")
    expect(page.locator("#op-attn")).to_have_count(0)

    search(page, "LOSS linear_cross")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("linear_cross_entropy loss")
    assert page.url.endswith("&op=linear_cross_entropy")

    page.set_viewport_size({"width": 360, "height": 700})
    page.reload()
    spec = popcorn.KERNELS["linear_cross_entropy"].spec
    expect(page.locator(".definition code")).to_have_text([spec.describe(), spec.formula])
    assert {"torch", "popcorn", "hardware limit"} <= plotted(page, ".time").keys()
    assert {"torch", "popcorn"} <= plotted(page, ".memory").keys()
    roofline = plotted(page, "#roofline")
    peak = max(rate for _, rate in roofline["roof"])
    assert peak / 2 < max(rate for _, rate in roofline["popcorn"]) < peak
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_first_view_compares_what_runs_with_the_records_of_stock_and_liger(shipped):
    page = shipped("time=wall")
    expect(page.locator("#runs .caption")).to_contain_text("not a whole model's speed-ups")
    page.focus("#step")
    page.keyboard.type("d")
    expect(page.locator("#step")).to_have_value("decoding, 16 sequences")
    row = page.locator("#runs tr:has(#runs-swiglu)")
    expect(row.locator(".size")).to_have_text("rows=16 hidden=14336")
    expect(page.locator("#step")).to_be_focused()
    walls = {
        entry.impl: entry.timing.wall_us
        for entry in shipped_store().entries("swiglu")
        if entry.timing and entry.dims == {"...": 16, "hidden": 14336} and "bfloat16" in entry.kind and not entry.grad
    }
    gains = [float(text.removesuffix("×")) for text in row.locator(".gain").all_text_contents()]
    runs = row.locator(".impl").text_content()
    assert gains == pytest.approx([walls[rival] / walls[runs] for rival in ("torch", "liger")], rel=0.01)
    page.click("#runs-swiglu")
    expect(page.locator("#sweep")).to_have_value("hidden=14336 · bf16 · forward")


def test_the_keyboard_alone_reaches_an_op_and_the_focus_is_always_seen(shipped):
    page = shipped("q=rms_norm")
    page.focus("#time")

    def press(key, focused):
        page.keyboard.press(key)
        expect(page.locator(focused)).to_be_focused()
        assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"

    press("Tab", "#search")
    press("Tab", "#op-rms_norm")
    press("Tab", "#row-rms_norm")
    press("Shift+Tab", "#op-rms_norm")
    press("ArrowDown", "#op-rms_norm_gated")
    press("Enter", "h1:has-text('rms_norm_gated')")
    press("Tab", "#sweep")
    press("Tab", "#figures")
    press("Tab", "a.sweep >> nth=0")
    press("Tab", "a.sweep >> nth=1")
    press("Enter", "a.sweep[aria-current=true]")
    page.evaluate("history.go(-2)")
    expect(page.locator("h1")).to_have_text("NVIDIA H200")
    expect(page.locator("#op-rms_norm_gated")).to_be_focused()


def test_back_a_reload_and_a_shared_link_keep_the_search_the_size_and_the_scroll(shipped):
    page = shipped("op=rms_norm")
    search(page, "norm")
    page.select_option("#sweep", size := "normalized_shape=768 · bf16 · forward")
    page.click("#figures")
    expect(page.locator("#sizes table").first).to_be_visible()
    page.evaluate("scrollTo(0, 900)")
    link = page.url

    def is_as_left(top):
        expect(page.locator("#sweep")).to_have_value(size)
        expect(page.locator("#search")).to_have_value("norm")
        assert page.evaluate("scrollY") == pytest.approx(top, abs=1)

    # Playwright would scroll the page to click the link.
    page.locator("#op-l2_norm").evaluate("link => link.focus({preventScroll: true})")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text("l2_norm")
    assert page.evaluate("scrollY") == 0
    page.go_back()
    is_as_left(900)
    page.evaluate("scrollTo(0, 1500)")
    page.reload()
    is_as_left(1500)
    expect(page.locator("#sizes table").first).to_be_visible()
    page.goto("about:blank")
    page.goto(link)
    is_as_left(0)
    page.select_option("#grad", "both")
    expect(page.locator("#sweep")).to_have_value(f"{size} + backward")


def test_a_setting_that_the_page_lacks_is_named(shipped):
    expect(shipped("op=rope&device=B200&dtype=fp8").locator(".notice")).to_have_text(
        ["This page has no device B200, so it shows NVIDIA H200.", "This page has no dtype fp8, so it shows all."]
    )


CUT_OFF = """all => all.filter(each => {
    const text = document.createRange();
    text.selectNodeContents(each);
    const [own, box] = [text, each.closest("td, .region")].map(part => part.getBoundingClientRect());
    return !own.width || own.left < box.left - 1 || own.right > Math.min(box.right + 1, innerWidth);
}).map(each => each.textContent)"""


@pytest.mark.parametrize("width", [360, 1280])
def test_every_speed_up_and_figure_can_be_read(shipped, width):
    page = shipped(width=width)
    assert page.locator("#runs .gain").count() > 5 and page.locator("#runs td:not(:empty)").evaluate_all(CUT_OFF) == []
    page.click("#runs-rms_norm")
    page.click("#figures")
    expect(page.locator("#sizes td[data-header=speed-up]").first).to_have_text("1.00×")
    assert page.locator(".region .gain").count() > 20
    assert page.locator(".region .gain, #sizes td").evaluate_all(CUT_OFF) == []
    assert not re.search(r"\b(dispatch cost|held|floor|admit)", page.inner_text("main"))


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
    expect(page.locator("a.sweep").first.locator(".region")).to_have_text(["2 tokens torch", "64 tokens mine 3.00×"])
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
    assert page.locator(".notice").all_text_contents() == [
        "This page has no op named <i>gone</i>.",
        "This page has no dtype <i>, so it shows all.",
    ]
    page.click("#ops a >> nth=1")
    expect(page.locator("h1")).to_have_text("<b onclick=alarm=1> yours")
    page.click("#ops a >> nth=0")
    page.click("#failed summary")
    page.click("#sizes summary")
    expect(page.locator("#failed table")).to_be_visible()
    expect(page.locator("#sizes table").first).to_be_visible()
    assert page.text_content("#failed .reason") == f"wrong result: {HOSTILE}"
    assert {HOSTILE, "__proto__"} <= set(page.locator(".tile .impl").all_text_contents())
    assert page.locator("img, b, i, main script").count() == 0 and page.evaluate("typeof alarm") == "undefined"
