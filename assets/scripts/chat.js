// Any of the chat's views: a conversation, a batch, or the list of either. It follows chat_patch.js.

const afterDrawing = [];

function draw() {
  const template = document.createElement("template");
  template.innerHTML = props.value ?? "";
  const around = [];
  for (let each = document.activeElement; element.contains(each); each = each.parentElement) around.push(each);
  const added = [];
  patch(element, template.content, added);

  const asking = added.map((node) => (node.matches?.("[data-focus]") ? node : node.querySelector?.("[data-focus]"))).find(Boolean);
  if (asking) {
    asking.focus();
    asking.setSelectionRange?.(asking.matches("input") ? 0 : asking.value.length, asking.value.length);
  } else if (around.length && !around[0].isConnected) {
    // The keyboard goes on from near what has gone.
    around.find((each) => each.isConnected && each.querySelector("button"))?.querySelector("button").focus({ preventScroll: true });
  }

  // For this window alone, so that each of two comes back to its own after a reload.
  const { pane, chat } = element.querySelector("[data-pane]")?.dataset ?? {};
  try {
    if (pane) sessionStorage.setItem(`quantui-${pane}`, chat);
  } catch {} // A browser that refuses cookies refuses this too.
  afterDrawing.forEach((then) => then());
}

queueMicrotask(draw);
watch("value", draw);

const hasKeyboard = () => matchMedia("(pointer: fine)").matches;

element.addEventListener("click", (event) => {
  if (event.target.closest("[data-then-type]") && hasKeyboard()) document.querySelector("#composer textarea").focus();
});

// A <form data-event="x" data-value="y"> fires x, with a list of what was typed under each name.
element.addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = new FormData(event.target);
  const lists = [...typed.keys()].map((name) => [name, typed.getAll(name)]);
  trigger(event.target.dataset.event, { ...Object.fromEntries(lists), value: event.target.dataset.value });
});

element.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") event.target.closest("form, .asking")?.querySelector("[data-cancel]")?.click();
  if (event.key === "Enter" && !event.shiftKey && event.target.matches("textarea") && hasKeyboard()) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});

let pause;
element.addEventListener("input", ({ target }) => {
  if (!target.dataset.search) return;
  clearTimeout(pause);
  pause = setTimeout(() => trigger(target.dataset.search, { value: target.value }), 200);
});
