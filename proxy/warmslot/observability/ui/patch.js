// Makes a node's children like another's, and touches only what differs. So a selection, the focus, an open
// <details> and a scroll position all outlast a refresh.
const keyOf = (node) => node.dataset?.key;

export function patch(parent, wanted) {
  const keys = new Set([...wanted.childNodes].map(keyOf));
  for (const old of [...parent.childNodes]) if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  const rest = [...parent.childNodes];
  for (const node of [...wanted.childNodes]) {
    // A node with a key is found wherever it is. Any other must be the next.
    const isSame = (old) => old.nodeName === node.nodeName && keyOf(old) === keyOf(node);
    const at = (keyOf(node) ? rest : rest.slice(0, 1)).findIndex(isSame);
    for (const skipped of rest.splice(0, at)) skipped.remove();
    if (at < 0) parent.insertBefore(node, rest[0] ?? null);
    else update(rest.shift(), node);
  }
  for (const old of rest) old.remove();
}

function update(old, node) {
  if (old.isEqualNode(node)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.data = node.data);
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) old.setAttribute(name, value);
  patch(old, node);
}
