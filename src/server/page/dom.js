// Builds the document from plain trees, in which a string is always a text node and never markup.

export function node(tag, attributes, ...children) {
  return { tag, attributes, children: children.flat() };
}

// What each element was made from, apart from its children.
const signatures = new WeakMap();

function signatureOf(tree) {
  return typeof tree === "string" ? undefined : JSON.stringify([tree.tag, tree.attributes]);
}

export function create(tree) {
  if (typeof tree === "string") return document.createTextNode(tree);
  const element = document.createElement(tree.tag);
  for (const [name, value] of Object.entries(tree.attributes)) element.setAttribute(name, value);
  for (const child of tree.children) element.append(create(child));
  signatures.set(element, signatureOf(tree));
  return element;
}

// Makes the children of `parent`, from `first` on, match the trees. What already matches is left
// alone, which keeps the reader's selection and focus, and the browser's layout.
export function patch(parent, trees, first = 0) {
  trees.forEach((tree, i) => {
    const old = parent.childNodes[first + i];
    if (!old) parent.append(create(tree));
    else if (signatures.get(old) !== signatureOf(tree)) old.replaceWith(create(tree));
    else if (typeof tree !== "string") patch(old, tree.children);
    else if (!tree.startsWith(old.data)) old.data = tree;
    else if (tree.length > old.length) old.appendData(tree.slice(old.length));
  });
  while (parent.childNodes.length > first + trees.length) parent.lastChild.remove();
}

// Long text as blocks of lines, so that adding to it lays out only the last block again.
export function lineBlocks(text) {
  const blocks = text.match(/(?:[^\n]*\n){1,40}|[^\n]+/g) ?? [];
  return blocks.map((block) => node("span", { class: "lines" }, block));
}
