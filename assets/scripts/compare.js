// The Compare tab's board. Like the Jobs board, it asks the server directly, and only as often as something can change.

// In the address, so that a reload shows the same comparison.
let looking = { opened: new URL(location).searchParams.get("comparison") };
let active = false;
let asked = Promise.resolve();

function ask(action = "refresh", value = "") {
  asked = asked.then(async () => {
    const answer = await server.answer({ action, value, looking });
    element.classList.toggle("offline", !answer);
    if (!answer) return;
    if (action === "export") return answer.file && download(answer.file, `comparison-${value}.json`);
    ({ looking, active } = answer);
    props.value = answer.board;
    if (action === "refresh") return;
    const url = new URL(location);
    if (looking.opened) url.searchParams.set("comparison", looking.opened);
    else url.searchParams.delete("comparison");
    history.replaceState(null, "", url);
    if (action === "open" || action === "delete") requestAnimationFrame(reveal);
  });
  return asked;
}

function reveal() {
  const card = element.querySelector("[data-opened]");
  card?.querySelector("h2").focus({ preventScroll: true });
  card?.scrollIntoView({ block: "nearest" });
}

function download(text, name) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// The board itself is hidden while it is empty.
const tab = element.closest("#compare");

async function follow() {
  if (active && tab.offsetParent && !document.hidden) await ask();
  setTimeout(follow, 1000);
}

const openStarted = () => props.started && ask("open", props.started);

openStarted();
watch("started", openStarted);
follow();
new IntersectionObserver((seen) => seen.at(-1).isIntersecting && ask()).observe(tab);
element.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-action]");
  if (!button) return;
  // Gradio reuses the element, so a second Enter would press its successor.
  button.closest(".buttons")?.focus({ preventScroll: true });
  ask(button.dataset.action, button.value);
});
