"""Steps in the Chat tab."""

from quantui.jobs.chat_format import ChatContent, encode
from quantui.jobs.owners import LOCAL_OWNER


def seed(app, name, *turns):
    """A saved conversation."""
    (app.home / "conversations").mkdir(exist_ok=True)
    content = ChatContent(owner=LOCAL_OWNER, turns=list(turns), changed=1_700_000_000)
    (app.home / "conversations" / f"{name}.json").write_bytes(encode(content))


def saved(page, within="#library"):
    return page.locator(f"{within} .saved li")


def reopen(page, title):
    saved(page).filter(has_text=title).locator(".about").click()


def field(page, label):
    return page.locator("#chat").get_by_label(label).first


def pick(page, label, option):
    page.get_by_label(label).click()
    page.get_by_role("option", name=option).click()


def unfold(page, name):
    page.get_by_role("button", name=name).click()


def exported(page, within, name):
    if within == "#transcript":
        page.locator(".menu summary").click()
    with page.expect_download() as download:
        page.locator(within).get_by_role("link", name=name).click()
    return download.value.path().read_text(encoding="utf-8-sig")
