"""JupyterLab on loopback, and Chromium to drive it."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from course_utils.commands.cli import JUPYTER_SETTINGS

SECONDS = 240  # for anything at all: the machine may be busy with other tests


def find_chromium():
    """None stands for Playwright's own."""
    names = os.getenv("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    return next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def jupyterlab(folder, theme="Light"):
    """Give a page that is logged in to a new server in this folder. Its URLs may be relative."""
    with tempfile.TemporaryDirectory() as name, _server(folder, Path(name), theme) as info:  # noqa: SIM117
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=find_chromium())
            page = browser.new_page(base_url=info["url"], viewport={"width": 1200, "height": 900})
            page.set_default_timeout(1000 * SECONDS)
            # Pages may name fonts or scripts elsewhere. Nothing is fetched from there.
            page.context.route(lambda url: not url.startswith(info["url"]), lambda r: r.abort())
            page.goto(f"login?token={info['token']}&next=/api/status")
            yield page
            browser.close()


@contextlib.contextmanager
def _server(folder, home, theme):
    for plugin, values in {
        "apputils-extension/themes": {"theme": f"JupyterLab {theme}"},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }.items():
        path = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    places = {f"JUPYTER_{kind}_DIR": str(home / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    places |= {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings")}
    places |= {"JUPYTERLAB_WORKSPACES_DIR": str(home / "workspaces")}
    places |= {"JUPYTER_CONFIG_PATH": str(JUPYTER_SETTINGS)}  # as `compile-course start` does
    places |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    options = "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"
    line = [sys.executable, "-m", "jupyterlab", *options, "--LabApp.extension_manager=readonly"]
    env = os.environ | places | {"JUPYTER_TOKEN": secrets.token_hex()}
    with (home / "log").open("w") as log:
        server = subprocess.Popen(line, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + SECONDS
        while "is running at" not in (said := (home / "log").read_text()):
            assert server.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.2)
        yield json.loads(next(home.glob("RUNTIME/jpserver-*.json")).read_text())
    finally:
        server.terminate()
        server.wait(SECONDS)


def open_notebook(page, name):
    page.goto(f"lab/tree/{name}")
    page.get_by_text("(ipykernel) | Idle").wait_for()


def run_all(page):
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()


def cell_with(page, text):
    return page.locator(".jp-CodeCell").filter(has=page.locator(".cm-content", has_text=text)).first
