// The Jobs board. It asks the server directly: a Gradio event each second would take a fifth of a core from the job.

const address = () => new URL(location);
// In the address, so that a reload shows the same job.
let focus = { opened: address().searchParams.get("job") };
let problem = "";
let asked = Promise.resolve();

function ask(action = "refresh", job = null) {
  asked = asked.then(async () => {
    const answer = await server.answer({ action, job, focus });
    element.classList.toggle("offline", !answer);
    if (!answer) return;
    focus = answer.focus;
    if (action !== "refresh") {
      problem = answer.problem;
      const url = address();
      url.searchParams.set("job", job);
      history.replaceState(null, "", url);
    }
    props.value = problem + answer.board;
    await null; // It is drawn in a microtask.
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
  if (button) ask(button.dataset.action, button.value);
});
