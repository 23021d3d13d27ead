"""Runs a page in headless Chromium, whose WebGPU is SwiftShader on the CPU."""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
from urllib.parse import unquote

from tests.support import program

WEBGPU = "--enable-unsafe-webgpu --use-webgpu-adapter=swiftshader --enable-features=Vulkan --use-angle=swiftshader"
# A page's script calls `answer` once, with anything that JSON holds.
PRELUDE = """
const answer = (value) => console.log(`ANSWER ${encodeURIComponent(JSON.stringify(value))} END`);
const element = (id) => document.getElementById(id);
async function until(test) { while (!test()) await new Promise((resolve) => setTimeout(resolve, 20)); }
addEventListener("error", (event) => answer({ error: event.message }));
"""


def with_probe(page, script):
    return f'{page}<script type="module">{PRELUDE}{script}</script>'


def answer_of(url, folder, flags=WEBGPU):
    line = [program("chromium", "chromium-browser", "google-chrome"), "--headless", "--no-sandbox", *flags.split()]
    line += ["--disable-background-networking", "--enable-logging=stderr", "--remote-debugging-port=0"]
    line += ["--window-size=500,800", f"--user-data-dir={folder / 'profile'}", url]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, start_new_session=True) as browser:

        def end():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(browser.pid, signal.SIGKILL)

        (timer := threading.Timer(400, end)).start()
        try:
            log = []
            for entry in browser.stderr:
                if found := re.search(r"ANSWER (\S*) END", entry):
                    return json.loads(unquote(found[1]))
                log.append(entry)
            raise AssertionError("the page gave no answer:\n" + "".join(log[-20:]))
        finally:
            timer.cancel()
            end()
