// Hands the lists of models and backends their choices. Gradio's dropdown throws if they shrink while it is open.
async ({ models, backends }) => {
  const open = document.querySelector(':is(#sides, .backends) [role="combobox"][aria-expanded="true"]');
  const shown = open?.closest(".wrap").querySelectorAll('[role="option"]').length;
  if (open && shown > (open.readOnly ? backends : models).length) {
    open.blur();
    await new Promise((closed) => setTimeout(closed));
    setTimeout(() => document.activeElement === document.body && open.focus(), 100);
  }
  return [models, models, backends, backends].map((choices) => ({ __type__: "update", choices }));
}
