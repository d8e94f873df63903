// For quantui/web/kept_form.py. A browser that blocks storage throws, and then the app's copy serves alone.
({
  recall: (name) => () => {
    try {
      return sessionStorage.getItem("form " + name) ?? "";
    } catch {
      return "";
    }
  },

  // Only what was changed is kept, so that a later version's defaults take effect.
  take: (name, defaults) => (earlier, ...values) => {
    if (!earlier) return; // The fields are not filled in yet.
    const changed = {};
    Object.entries(defaults).forEach(([key, usual], index) => {
      const value = values[index];
      const files = [value].flat().filter((each) => each?.path);
      if (files.length) changed[key] = { uploads: files.map((file) => file.path.split(/[/\\]/).slice(-2).join("/")) };
      else if (String(value ?? "") !== String(usual ?? "")) changed[key] = value;
    });
    const snapshot = JSON.stringify(changed);
    try {
      sessionStorage.setItem("form " + name, snapshot);
    } catch {}
    (window.quantuiUnsaved ??= {})[name] = snapshot;
    dispatchEvent(new Event("quantui-unsaved"));
  },
})
