// The conversation: following a reply as it grows, the copy buttons and the menu. It follows chat.js.

// Or the browser would look up the host of each link that a model writes, before anyone clicks.
document.head.append(Object.assign(document.createElement("meta"), { httpEquiv: "x-dns-prefetch-control", content: "off" }));

let following = true;
let shown = {};

function follow() {
  const log = element.querySelector(".transcript");
  if (!log) return;
  const { chat, newest } = log.dataset;
  if (chat !== shown.chat || (newest && newest !== shown.newest)) following = true;
  else if (hasSelection(log) || log.querySelector(".editor:focus-within")) return;
  if (following && chat) log.scrollTop = log.scrollHeight;
  shown = { chat, newest, top: log.scrollTop };
}

afterDrawing.push(follow);
new ResizeObserver(follow).observe(element); // It is drawn while its tab is hidden too.
element.addEventListener("scroll", ({ target: log }) => {
  if (!log.matches(".transcript") || !log.clientHeight) return;
  // A scroll is reported late, when the reply may have grown again, so only going up ends the following.
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 8) following = true;
  else if (log.scrollTop < shown.top) following = false;
  shown.top = log.scrollTop;
}, true);

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // A page on plain HTTP, as a phone on the home network opens it, has only the older way.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}

element.addEventListener("click", async ({ target }) => {
  if (target.closest("summary:not(.bare)")) following = false;
  const button = target.closest("[data-clip], [data-clip-code]");
  if (!button || usersOwn.has(button)) return;
  usersOwn.add(button);
  const label = [...button.childNodes];
  const text = button.dataset.clip ?? button.closest(".code").querySelector("code").textContent;
  button.textContent = (await copy(text)) ? "Copied" : "Not copied";
  setTimeout(() => {
    button.replaceChildren(...label);
    usersOwn.delete(button);
  }, 1500);
});

const closeMenu = () => element.querySelector(".menu")?.removeAttribute("open");
document.addEventListener("click", (event) => event.target.closest(".menu > summary") || closeMenu());
element.addEventListener("keydown", (event) => event.key === "Escape" && closeMenu());

// Send and Stop take each other's place, and the keyboard would be left nowhere.
document.addEventListener("click", ({ target }) => {
  if (target.closest("#composer > button:not(#attach)") && hasKeyboard()) document.querySelector("#composer textarea").focus();
});
