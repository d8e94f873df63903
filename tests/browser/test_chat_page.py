"""The page itself, on saved conversations. Their model is gone, so a new turn ends at once and nothing is loaded."""

import json

from playwright.sync_api import expect

from tests.browser.accessibility import faults_in
from tests.browser.chat_steps import exported, field, reopen, saved, seed, unfold
from tests.browser.driver import answers, press, radio, send
from tests.web.conversations import HOSTILE, calling, picture_of, turn_of, with_reply

CODE = 'def f(a):\n\treturn a < "b"  # Why'
RICH = f"## Plan\n\n1. **One**\n2. Two\n\n| a | b |\n| - | - |\n| 1 | {'wide' * 40} |\n\n```python\n{CODE}\n```"
HAND_OVER = """([kind, name, bytes]) => {
    const files = new DataTransfer();
    files.items.add(new File([new Uint8Array(bytes)], name));
    const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
    const event = kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options);
    document.querySelector("#composer textarea").dispatchEvent(event);
}"""


def test_markdown_is_drawn_and_copied_and_a_hostile_reply_does_nothing(app, page):
    hostile = with_reply(turn_of(HOSTILE, HOSTILE, name="/gone"), reasoning=HOSTILE)
    seed(app, "a", turn_of("Show me", RICH, "Plain", name="/gone"), calling(hostile, [HOSTILE]))
    requests = []
    page.context.on("request", lambda request: requests.append(request.url))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(app.url + "?tab=chat")
    reopen(page, "Show me")
    rich, _, attack = answers(page, 3)
    expect(rich.locator("h4, li strong, td:first-child, .hl-k")).to_have_text(["Plan", "One", "1", "def", "return"])
    for name, text in (("Copy the code", CODE), ("Copy the reply", RICH)):
        rich.get_by_role("button", name=name).click()
        expect(rich.get_by_role("button", name=name)).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == text

    expect(attack.locator(".reasoning .markdown")).to_be_hidden()
    attack.get_by_text("Reasoning", exact=True).click()
    expect(attack.locator(".reasoning .markdown")).to_contain_text("<script>window.ran = 1</script>")
    links = page.locator(".transcript a").evaluate_all("all => all.map(link => link.href)")
    assert set(links) == {"https://example.invalid/a?b=%22c", "mailto:a@example.invalid"}
    assert page.locator(".transcript :is(img, script, iframe, style, link, [onload], [onclick])").count() == 0
    assert faults_in(page, "#chat") == []
    assert page.evaluate("window.ran") is None
    assert [url for url in requests if "leak" in url or not url.startswith(app.url)] == []


def test_results_edits_pictures_and_the_list_on_a_phone(app, browser, tmp_path):
    seed(app, "a", calling(turn_of("Weather?", "", "", name="/gone"), ["Oslo"], ["Oslo", "Rome"]))
    seed(app, "b", turn_of("Soup", "Add some saffron.", name="/gone"))
    with browser.new_context(viewport={"width": 390, "height": 844}, has_touch=True, is_mobile=True) as phone:
        page, faults = phone.new_page(), []
        page.on("pageerror", lambda error: faults.append(error.message))
        page.goto(app.url + "?tab=chat")
        page.get_by_role("button", name="Saved conversations").tap()
        page.get_by_label("Search conversations").fill("SAFFRON")
        expect(saved(page)).to_have_count(1)
        expect(saved(page)).to_contain_text("Add some saffron.")
        press(page, "Rename Soup")
        expect(page.get_by_label("Title", exact=True)).to_be_focused()
        page.keyboard.insert_text("<i>Dinner")
        page.keyboard.press("Enter")
        expect(saved(page).locator("b")).to_have_text("<i>Dinner")
        page.get_by_label("Search conversations").fill("")
        reopen(page, "Weather?")
        expect(page.locator(".answer .call")).to_contain_text(["Oslo", "Oslo", "Rome"])
        for part in ("#sides", "#composer", ".chat-tools"):
            expect(page.locator(part)).to_be_in_viewport(ratio=1)

        # A bad setting is named, and what was typed stays.
        unfold(page, "Tools and format")
        radio(page, "Regex").check()
        field(page, "Schema, regex or grammar").fill("(a")
        page.get_by_label("}, for both sides").fill("cold")
        page.get_by_label("on the right").fill("hot")
        press(page, "Send the results")
        expect(page.locator("#transcript .chat-notice")).to_contain_text("regex cannot be enforced")
        radio(page, "Free text").check()
        press(page, "Send the results")
        expect(page.locator(".given pre")).to_have_text(["cold", "hot"])
        answers(page, 4)

        red, green, blue = map(picture_of, ("red", "green", "blue"))
        (tmp_path / "red.png").write_bytes(red.data)
        (tmp_path / "notes.png").write_text("No picture")
        with page.expect_file_chooser() as choosing:
            press(page, "Attach pictures")
        choosing.value.set_files([tmp_path / "notes.png", tmp_path / "red.png"])
        expect(page.locator("#transcript .chat-notice")).to_contain_text("notes.png is not a PNG")
        for count, (kind, picture) in enumerate((("paste", green), ("drop", blue)), 2):
            page.evaluate(HAND_OVER, [kind, f"{kind}.png", list(picture.data)])
            expect(page.locator(".attached img")).to_have_count(count)
        press(page, "Remove paste.png")
        expect(page.locator(".attached img")).to_have_count(2)
        expect(page.locator("#composer")).to_have_attribute("aria-busy", "false")
        send(page, "And these?")
        answers(page, 6)
        expect(page.locator(".asked img").last).to_have_js_property("naturalWidth", 360)
        kept = {file.name for file in app.home.glob("conversations/a.pictures/*")}
        assert (kept, list(app.home.glob("uploads/*/picture-*"))) == ({red.digest, blue.digest}, [])

        page.get_by_role("button", name="Edit the message").first.tap()
        page.get_by_label("Edited message").fill("Weather\nnow?")
        press(page, "Send again")
        expect(page.locator(".prompt")).to_have_text(["Weather\nnow?"])
        answers(page, 2)
        assert json.loads(exported(page, "#transcript", "Export JSON"))["turns"][0]["prompt"] == "Weather\nnow?"
        press(page, "Earlier version")
        expect(page.locator(".prompt")).to_have_text(["Weather?", "And these?"])

        press(page, "Saved conversations")
        press(page, "Delete Weather?")
        press(page, "Delete it")
        expect(saved(page)).to_have_count(1)
        assert ([file.name for file in (app.home / "conversations").iterdir()], faults) == (["b.json"], [])
