// Brings a view's elements into line with new HTML. What stays the same is left alone, and with it the selection,
// the focus, what was typed, and each fold as its user left it.

const usersOwn = new WeakSet(); // Folds that the user has opened or closed, and buttons that show what they did.

function patch(parent, wanted, added) {
  let old = parent.firstChild;
  for (const node of [...wanted.childNodes]) {
    let match = old;
    if (node.nodeType === Node.ELEMENT_NODE) while (match && kind(match) !== kind(node)) match = match.nextSibling;
    if (match?.nodeType !== node.nodeType) {
      added.push(parent.insertBefore(node, old));
      continue;
    }
    while (old !== match) old = drop(old);
    if (node.nodeType !== Node.ELEMENT_NODE) patchText(match, node.data);
    else if (!match.isEqualNode(node)) patchElement(match, node, added);
    old = match.nextSibling;
  }
  while (old) old = drop(old);
}

function kind(node) {
  return `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0]}`;
}

function drop(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function patchText(node, text) {
  if (node.data === text) return;
  let same = 0;
  while (same < text.length && node.data[same] === text[same]) same++;
  node.replaceData(same, node.length, text.slice(same));
}

function patchElement(old, node, added) {
  if (old.matches("details")) {
    if (usersOwn.has(old) || hasSelection(old)) node.open = old.open;
  } else if (usersOwn.has(old)) return;
  for (const { name } of [...old.attributes]) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  patch(old, node, added);
}

function hasSelection(within) {
  return !getSelection().isCollapsed && within.contains(getSelection().anchorNode);
}

element.addEventListener("click", (event) => {
  const fold = event.target.closest("summary")?.parentElement;
  if (fold) usersOwn.add(fold);
});
