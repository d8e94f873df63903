from axe_playwright_python.sync_playwright import Axe


def faults_in(page, within="body"):
    """What axe-core finds serious, and any overflow: dark on a phone, then light on a desktop."""
    faults = []
    for dark, width in ((True, 390), (False, 1440)):
        page.set_viewport_size({"width": width, "height": 900})
        page.evaluate("dark => document.body.classList.toggle('dark', dark)", dark)
        page.evaluate("document.getAnimations().forEach(each => each.cancel())")
        if page.evaluate("document.documentElement.scrollWidth") > width:
            faults.append((width, "overflows"))
        for found in Axe().run(page, context=within).response["violations"]:
            if found["impact"] in ("serious", "critical"):
                faults.extend((width, found["id"], node["html"]) for node in found["nodes"])
    return faults
