// Runs once, as the masthead's script. `trigger` sends an event to quantui/web/page.py.

// A <button data-go="chat" value="x"> anywhere hands x to that tab's `arrival`, then opens the tab.
// Gradio learns this view's events from the quoted names here.
const links = ["to_quantize", "to_models", "to_chat"];

document.addEventListener("click", async (event) => {
  const button = event.target.closest("button");
  const { go, prompt = "", job, copy } = button?.dataset ?? {};
  if (links.includes("to_" + go)) trigger("to_" + go, { value: button.value, prompt, job });
  if (copy) {
    // The clipboard is closed to a page on plain HTTP, where the selection is the next best thing.
    getSelection().selectAllChildren(button.closest(".command").querySelector("pre"));
    const copied = await navigator.clipboard?.writeText(copy).then(() => true, () => false);
    button.textContent = copied ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  }
});

// After a button, the rest of a double click would land on whatever took its place.
let onButton = false;
addEventListener("click", (event) => {
  if (event.detail === 1) onButton = Boolean(event.target.closest("button"));
  if (event.detail > 1 && onButton) {
    event.preventDefault();
    event.stopPropagation();
  }
}, true);

const logOut = element.querySelector("[data-log-out]");
if (logOut) {
  const windows = new BroadcastChannel("log out");
  windows.onmessage = () => {
    sessionStorage.clear();
    location.reload();
  };
  logOut.addEventListener("click", async () => {
    const ended = await fetch("logout", { method: "POST" }).then((response) => response.ok, () => false);
    if (!ended) return (logOut.textContent = "No answer. Log out again");
    windows.postMessage(null);
    windows.onmessage();
  });
}

// When a step or tab opens and hides the button that had the focus, the keyboard goes on from the new panel.
new MutationObserver((changes) => {
  const tab = changes.findLast((change) => change.target.matches('[role="tab"][aria-selected="true"]'))?.target;
  requestAnimationFrame(() => {
    if (tab?.offsetParent && used && !document.activeElement?.offsetParent) tab.focus();
  });
}).observe(document.body, { subtree: true, attributeFilter: ["aria-selected"] });

let used = false;
for (const kind of ["keydown", "click"]) document.addEventListener(kind, () => (used = true), { once: true });

// Gradio's dropdowns open on any key, so one that Tab passes through would be left open.
addEventListener("keydown", (event) => event.key === "Tab" && event.target.role === "combobox" && event.stopPropagation(), true);

// Gradio names each radio button apart, so the browser's arrow keys do not know them as one group.
const arrows = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };
document.addEventListener("keydown", (event) => {
  if (!(event.key in arrows) || event.altKey || !event.target.matches('.segments [type="radio"]')) return;
  event.preventDefault();
  const group = [...event.target.closest(".segments").querySelectorAll('[type="radio"]:enabled')];
  const next = group.at((group.indexOf(event.target) + arrows[event.key]) % group.length);
  next.focus();
  next.click();
});
