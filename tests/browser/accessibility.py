from axe_playwright_python.base import AXE_SCRIPT

# A violation has its rule's impact, so the lesser rules need not run.
_SERIOUS_VIOLATIONS = """async (within) => {
    const lesser = axe._audit.rules.filter((rule) => ["minor", "moderate"].includes(rule.impact));
    const rules = Object.fromEntries(lesser.map((rule) => [rule.id, { enabled: false }]));
    const { violations } = await axe.run(within, { rules, resultTypes: ["violations"] });
    return violations.flatMap((found) => found.nodes.map((node) => [found.id, node.html]));
}"""


def faults_in(page, within="body"):
    """What axe-core finds serious, and any overflow: dark on a phone, then light on a desktop."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    faults = []
    for dark, width in ((True, 390), (False, 1440)):
        page.set_viewport_size({"width": width, "height": 900})
        page.evaluate("dark => document.body.classList.toggle('dark', dark)", dark)
        page.evaluate("document.getAnimations().forEach(each => each.cancel())")
        if page.evaluate("document.documentElement.scrollWidth") > width:
            faults.append((width, "overflows"))
        faults.extend((width, *found) for found in page.evaluate(_SERIOUS_VIOLATIONS, within))
    return faults
