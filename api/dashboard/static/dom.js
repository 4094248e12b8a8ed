// Building and updating elements. Text only ever becomes text nodes, so nothing that a user named is read as HTML.

const LIVE = ["checked", "selected"]; // properties that part from their attributes once the user has touched them

/** h("a.button", {href, onclick, style: {"--x": 1}, key}, ...children). The attributes may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  element.assigned = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on") || LIVE.includes(name) || name === "key") element[name] = element.assigned[name] = value;
    else if (name === "class") classes.push(...(value ? [value] : []));
    else if (name === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.className = classes.join(" ");
  element.append(...nodes(rest));
  return element;
}

function nodes(children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
  return present.map((child) => (child instanceof Node ? child : new Text(child)));
}

/** Make `parent` hold these new children, by changing the old ones: focus, selection and scrolling survive. */
export function render(parent, ...children) {
  const fresh = nodes(children);
  const wanted = new Set(fresh.map((node) => node.key));
  const keyed = new Map();
  for (const old of [...parent.childNodes].filter((node) => node.key !== undefined)) {
    if (wanted.has(old.key)) keyed.set(old.key, old);
    else old.remove();
  }
  let next = parent.firstChild;
  for (const node of fresh) {
    const old = node.key === undefined ? (next?.key === undefined ? next : null) : keyed.get(node.key);
    keyed.delete(node.key);
    const kept = old?.nodeName === node.nodeName ? patch(old, node) : node;
    if (kept === old && kept.contains(document.activeElement)) {
      // To move a node is to lose its focus, so those in its way move instead.
      while (kept !== next) next = moveToEnd(next);
    }
    if (kept === next) next = next.nextSibling;
    else parent.insertBefore(kept, next);
  }
  while (next) {
    const after = next.nextSibling;
    next.remove();
    next = after;
  }
}

/** Gives the node that came after it. */
function moveToEnd(node) {
  const after = node.nextSibling;
  node.parentNode.append(node);
  return after;
}

function patch(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style")
      old.style.cssText = value; // the page's policy forbids setting the attribute
    else old.setAttribute(name, value);
  }
  for (const name of Object.keys(old.assigned ?? {})) if (!(name in fresh.assigned)) old[name] = null;
  Object.assign(old, fresh.assigned, { assigned: fresh.assigned });
  render(old, ...fresh.childNodes);
  return old;
}
