"""Headless Chromium, with no network."""

import base64
import functools
import os
import re
import shutil
import zlib

import pytest
from selenium import webdriver

KEYS = webdriver.Keys
# These elements stick out of the window, or hide a part of what they hold. Only a box that is made for it may scroll.
CUT_OFF = """
for (const details of document.querySelectorAll("details")) details.open = true;
return [...document.querySelectorAll("main *")].filter((one) => !one.parentNode.closest(".scrolls") && (
  one.getBoundingClientRect().right > innerWidth + 1 ||
  (!one.matches(".scrolls, select") && getComputedStyle(one).overflowX !== "visible" &&
    one.scrollWidth > one.clientWidth + 1)
)).map((one) => one.outerHTML.slice(0, 80));
"""


class Browser:
    def __init__(self, driver):
        self.driver, self.ask = driver, driver.execute_script
        self.find = functools.partial(driver.find_elements, "css selector")

    def open(self, path, width=1280, scheme="light"):
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.driver.get(path.as_uri())

    def unfold(self):
        self.ask("for (const details of document.querySelectorAll('details')) details.open = true")

    def texts(self, selector):
        return self.ask("return [...document.querySelectorAll(arguments[0])].map((one) => one.textContent)", selector)

    def rows(self, selector):
        """Gives the texts of the cells in each row of a table."""
        rows = "[...document.querySelector(arguments[0]).rows]"
        return self.ask(f"return {rows}.map((row) => [...row.cells].map((cell) => cell.textContent))", selector)

    def press(self, selector, title):
        """Presses a button by keyboard."""
        self.find(selector)[self.texts(selector).index(title)].send_keys(KEYS.ENTER)

    def printed(self):
        """Prints the page as the dialog does by default, and gives the PDF's number of pages and what they draw."""
        pdf = base64.b64decode(self.driver.execute_cdp_cmd("Page.printToPDF", {})["data"])
        streams = re.findall(rb"/FlateDecode[^>]*>>\s*stream\n(.*?)\nendstream", pdf, re.DOTALL)
        return len(re.findall(rb"/Type /Page\b", pdf)), b"".join(map(zlib.decompress, streams))


@pytest.fixture(scope="module")
def chromium():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("chromedriver is not installed")
    options = webdriver.ChromeOptions()
    for flag in ("headless", "disable-gpu", "disable-background-networking", "host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(f"--{flag}")
    options.add_argument("--disable-features=BackForwardCache")  # So Back loads the page again, and restores its form.
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.fixture
def browser(chromium):
    yield Browser(chromium)
    assert chromium.get_log("browser") == []
