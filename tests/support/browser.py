"""Runs a script in a page under headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

FLAGS = """
    --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --window-size=1300,900 --dump-dom
"""
PROLOGUE = '<script>errors = []; addEventListener("error", (event) => errors.push(event.message));</script>'
EPILOGUE = """<script>addEventListener("load", () => {
  const value = (() => { %s })();
  document.body.appendChild(document.createElement("output")).textContent = JSON.stringify({ value, errors });
});</script>"""


def evaluate(page, script, folder, *flags):
    """What `script`, the body of a function, returns once the page has loaded without an error."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium on the PATH")
    path = folder / "page.html"
    path.write_text(page.replace("<title>", f"{PROLOGUE}<title>", 1) + EPILOGUE % script, encoding="utf-8")
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [
        chromium,
        *FLAGS.split(),
        *sandbox,
        *flags,
        f"--user-data-dir={folder / 'user'}",
        path.as_uri(),
    ]
    run = subprocess.run([*command, "--enable-logging=stderr"], capture_output=True, text=True, timeout=180)
    console = [line for line in run.stderr.splitlines() if "CONSOLE" in line]
    output = re.search(r"<output>(.*)</output>", run.stdout, re.DOTALL)
    assert output, console or run.stderr
    result = json.loads(html.unescape(output[1]))
    assert not result["errors"] and not console, (result["errors"], console)
    return result["value"]
