"""The system's Chromium, kept from calling home."""

import shutil

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_OFF = ("gpu", "quic", "background-networking", "component-update", "sync")


def launch(playwright):
    flags = ["--no-first-run", *(f"--disable-{feature}" for feature in _OFF)]
    return playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
