// For quantui/web/live_view.py. `stamp` spells some fields' values, and an answer carries the stamp that it was asked with.
((stamp) => ({
  ask: (count, carrier, about) => (...inputs) =>
    inputs.slice(0, count).with(carrier, JSON.stringify(stamp(about.map((index) => inputs[index])))),

  show: (id, count, unknown, outdated) => (carried, ...values) => {
    const now = stamp(values.slice(0, count));
    const answers = (window.quantuiAnswers ??= {});
    // Answers may arrive out of order, so the last one that held is remembered.
    const known = [JSON.parse(carried || "null"), answers[id]].filter(Boolean);
    const fresh = known.find((answer) => JSON.stringify(answer.stamp) === JSON.stringify(now));
    if (fresh) return (answers[id] = fresh).updates;
    return answers[id]?.stamp[0] === now[0] ? outdated : unknown;
  },
}))((values) => values.map((value) => [value ?? []].flat().map((each) => each.path ?? each).join("\n")))
