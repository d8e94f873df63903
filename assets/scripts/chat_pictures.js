// Pictures that are chosen, pasted or dropped. It follows chat.js, and quantui/web/chat_uploads.py takes them.

const chooser = Object.assign(document.createElement("input"), { type: "file", multiple: true, accept: settings.suffixes });
const composer = () => document.querySelector("#composer");
let uploading = 0;

async function attach(files) {
  files = [...files].slice(0, settings.mostPictures + 1); // One too many, so that it is refused in words.
  if (!files.length) return;
  composer().ariaBusy = String(++uploading > 0);
  const uploads = await Promise.all(files.filter((file) => file.size <= settings.mostBytes).map(uploaded));
  const too_large = files.filter((file) => file.size > settings.mostBytes).map((file) => file.name);
  trigger("add_pictures", { uploads, too_large });
  setTimeout(() => (composer().ariaBusy = String(--uploading > 0)), 500);
}

async function uploaded(file) {
  const secret = [...crypto.getRandomValues(new Uint8Array(16))].map((byte) => byte.toString(16).padStart(2, "0"));
  const { path } = await upload(new File([file], `picture-${secret.join("")}`)).catch(() => ({}));
  return { name: file.name, path };
}

chooser.addEventListener("change", () => {
  attach(chooser.files);
  chooser.value = "";
});
document.addEventListener("click", (event) => event.target.closest("#attach") && chooser.click());

// A message waits for its pictures.
for (const name of ["click", "keydown", "keypress"]) {
  addEventListener(name, (event) => {
    const sends = name === "click" ? event.target.closest("#send") : event.key === "Enter" && event.target.closest("#composer");
    if (!uploading || !sends) return;
    event.preventDefault();
    event.stopPropagation();
  }, true);
}

// Cells and paragraphs are copied with a picture of themselves, and then the text is what is meant.
document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  const isProse = types.includes("text/plain") && types.includes("text/html");
  if (!event.target.closest?.("#conversation") || !files.length || isProse) return;
  event.preventDefault();
  attach(files);
});

for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    const over = event.target.closest?.("#conversation") && event.dataTransfer.types.includes("Files");
    composer()?.toggleAttribute("data-dropping", Boolean(over) && name === "dragover");
    if (over) event.preventDefault();
    if (over && name === "drop") attach(event.dataTransfer.files);
  });
}
