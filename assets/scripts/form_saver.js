// Sends the server what kept_form.js has taken. A Gradio event for each key would make typing lag.

const unsaved = (window.quantuiUnsaved ??= {});
let saved = Promise.resolve();

async function saveLatest() {
  const values = unsaved[props.form];
  delete unsaved[props.form];
  if (values) await server.save(values);
}

// In turn, so that older values cannot overtake newer ones.
const save = () => (saved = saved.then(saveLatest, saveLatest));

addEventListener("quantui-unsaved", save);
save(); // Gradio may run this script only once its tab is opened.
