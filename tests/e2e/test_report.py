"""The report, in a real browser."""

import asyncio
import json
import re
import shutil
import subprocess

import pytest

from tests.support.browser import browser_page, needs_chromium
from tests.support.runs import QUARTET, function, quartet, write_lines

pytestmark = needs_chromium
HOSTILE = '</script><img src=x onerror=alert(1)><!-- <a href="https://a.invalid">$x %{y}</a>'


async def test_a_run_leaves_a_page_that_shows_its_text_as_text(run):
    rows = [{"prompt": HOSTILE}, *({"prompt": f"the {number}"} for number in range(15))]
    write_lines(run.home / "prompts.jsonl", rows)
    watched = function("letters", name=json.dumps("<b>v</b>"))
    run.train(
        "data.eval=prompts.jsonl", "eval.every=5", "train.steps=15", f"eval.rewards=[{watched}]"
    )
    async with browser_page() as page:
        await page.goto((run.dir / "report.html").as_uri())
        assert (await page.inner_text("h1")).startswith(("Better", "Mixed"))
        (row,) = await page.locator("tr", has_text="reward").all_inner_texts()
        before, after = run.metrics[0]["eval/before/reward"], run.metrics[-1]["eval/reward"]
        assert row.split()[1:3] == [f"{before:.3g}", f"{after:.3g}"]
        await page.wait_for_selector("#curves .main-svg")
        curve = await page.evaluate("document.querySelector('.plot').data[0].y")
        assert curve == [
            float(f"{step_metrics['reward/mean']:.5g}") for step_metrics in run.metrics
        ]
        assert "<b>v</b>" in await page.locator(".legendtext").all_text_contents()
        idle = re.findall(r"(\w+)\s+\d+%", await page.inner_text("#time"))
        assert sorted(idle) == ["reward", "rollout", "trainer"]

        await page.fill("#search", "ONERROR")
        assert await page.locator(".prompt").all_inner_texts() == [HOSTILE]
        steps = await page.locator("#transcripts .responses .quiet").all_inner_texts()
        assert [label.split()[1] for label in steps] == ["0", "5", "10", "15"]

        other = shutil.copytree(
            run.dir, run.dir.with_name("<i>other"), ignore=shutil.ignore_patterns("checkpoints")
        )
        await asyncio.to_thread(quartet, "report", run.dir, other, f"--out={run.home}/both.html")
        await page.goto((run.home / "both.html").as_uri())
        await page.locator("#curves").scroll_into_view_if_needed()
        await page.wait_for_selector(".legendtext")
        legend = await page.locator(".legendtext").all_text_contents()
        assert {"tiny: training", "<i>other: training"} <= set(legend)
        assert await page.locator("img, a, i, b").count() == 0
        assert page.faults == []


@pytest.mark.slow
async def test_the_page_follows_a_live_run(run):
    training = run.start(
        "train.steps=100000", f"rewards=[{function('slow')}]", stdout=subprocess.DEVNULL
    )
    try:
        run.wait_for_step(training, 1)
        command = [QUARTET, "report", run.dir, "--follow"]
        following = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert "follows the run" in following.stdout.readline()
        async with browser_page() as page:
            await page.goto((run.dir / "report.html").as_uri())
            first = await page.inner_text("#verdicts .quiet")
            await page.fill("#search", "abacus")
            await page.click("h1")
            await page.locator("#verdicts .quiet").filter(has_not_text=first).wait_for()
            assert first.endswith("live") and await page.input_value("#search") == "abacus"
    finally:
        training.terminate()
        training.communicate()
    following.communicate(timeout=60)
    assert '"refresh": 0' in (run.dir / "report.html").read_text()
