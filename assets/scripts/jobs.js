// The Jobs board. It asks the server directly: a Gradio event each second would take a fifth of a core from the job.

const address = () => new URL(location);
const shownJob = () => element.querySelector(".buttons")?.dataset.job;
// In the address, so that a reload shows the same job.
let focus = { opened: address().searchParams.get("job") };
let problem = "";
let asked = Promise.resolve();

function ask(action = "refresh", job = null) {
  const fields = Object.fromEntries(new FormData(element.querySelector("form") ?? undefined));
  asked = asked.then(async () => {
    // The next job to run must not slip under a pointer that is about to cancel this one.
    focus.opened ??= element.querySelector(".buttons:is(:hover, :focus-within)")?.dataset.job;
    const answer = await server.answer({ action, job, fields, focus });
    element.classList.toggle("offline", !answer);
    if (!answer) return;
    focus = answer.focus;
    if (action !== "refresh") {
      problem = answer.problem;
      const url = address();
      url.searchParams.set("job", job);
      history.replaceState(null, "", url);
    }
    const before = shownJob();
    props.value = problem + answer.board;
    await null; // It is drawn in a microtask.
    if (shownJob() !== before) element.querySelector("form")?.reset(); // What was typed for one is not for the next.
    element.querySelector("[data-prompt]")?.click();
  });
  return asked;
}

async function follow() {
  if (element.offsetParent && !document.hidden) await ask();
  setTimeout(follow, 1000);
}

const openStarted = () => props.started && ask(props.started.demo ? "follow" : "open", props.started.job);

openStarted(); // Gradio may run this script only once the first job has opened the tab.
watch("started", openStarted);
follow();
new IntersectionObserver((seen) => seen.at(-1).isIntersecting && ask()).observe(element);
element.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-action]");
  if (!button) return;
  button.closest(".buttons")?.focus(); // Gradio reuses the element, so a second Enter would press its successor.
  ask(button.dataset.action, button.value);
});
element.addEventListener("submit", (event) => {
  event.preventDefault();
  element.querySelector("[data-action=resume]")?.click();
});
