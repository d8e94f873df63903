// The view of a conversation or of a batch.

let asking = false;

function drawn() {
  // For this window alone, so that each of two comes back to its own after a reload.
  const { pane, chat } = element.querySelector("[data-pane]")?.dataset ?? {};
  try {
    if (pane) sessionStorage.setItem(`quantui-${pane}`, chat);
  } catch {} // A browser that refuses cookies refuses this too.

  // Gradio patches elements in place, so the focus could be left on the button that deletes.
  const keep = element.querySelector("[data-keep]");
  if (keep && !asking) keep.focus();
  asking = Boolean(keep);
}

drawn();
watch("value", drawn);

// These buttons vanish once pressed, and the keyboard would be left nowhere.
element.addEventListener("click", (event) => {
  if (event.target.closest("[data-then-type]") && matchMedia("(pointer: fine)").matches) {
    document.querySelector("#composer textarea").focus();
  }
});
