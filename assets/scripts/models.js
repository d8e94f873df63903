// The Models tab. `trigger` sends an event to quantui/web/models_tab.py, which learns them from the quoted names here.

const LOOK_MS = 3000;
const resultIn = (address) => new URL(address).searchParams.get("result") ?? "";

element.addEventListener("submit", (event) => {
  event.preventDefault();
  trigger("filled", { value: event.target.dataset.form, fields: Object.fromEntries(new FormData(event.target)) });
});

// Jobs, terminals and other windows add and remove results.
setInterval(() => element.offsetParent && !document.hidden && trigger("look"), LOOK_MS);

// The open report is in the address, for a reload, a bookmark and the Back button.
function remember(name) {
  if (name === resultIn(location)) return;
  const url = new URL(location);
  if (name) url.searchParams.set("result", name);
  else url.searchParams.delete("result");
  history.pushState(null, "", url);
}

// Gradio patches a view's elements in place, so typed text and focus would pass from one screen to the next.
let last = {};
watch("value", () => {
  const now = { ...element.querySelector("[data-screen]")?.dataset };
  if (last.screen !== undefined && (now.screen !== last.screen || now.panel !== last.panel)) {
    element.querySelectorAll("form").forEach((form) => form.reset());
    const buttons = [...element.querySelectorAll("button")];
    const row = buttons.find((button) => button.matches(".result-name") && button.value === last.screen);
    const opener = buttons.find((button) => button.dataset.event === "panel" && button.value === last.panel);
    const title = element.querySelector("[data-title]");
    (element.querySelector("[data-first]") ?? row ?? (now.screen === last.screen ? opener : title))?.focus();
  }
  if (now.screen !== (last.screen ?? "")) remember(now.screen);
  last = now;
});

addEventListener("popstate", () => trigger("open", { value: resultIn(location) }));
if (resultIn(location)) trigger("open", { value: resultIn(location) });
