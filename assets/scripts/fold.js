// For `show_changes` in quantui/web/parts.py.
({
  label: (title, defaults) => (...values) => {
    const changed = defaults.filter((usual, index) => String(values[index] ?? "") !== String(usual ?? "")).length;
    return { __type__: "update", label: changed ? `${title} (${changed} set)` : title };
  },
})
