// The report's data, and the helpers that all scripts share. Text only ever enters as text nodes.

const report = JSON.parse(document.getElementById("data").textContent);
const { ops, phrases } = report;
const CALLER = -1;

const byId = (id) => document.getElementById(id);
const range = (start, stop) => Array.from({ length: stop - start }, (_, n) => start + n);
const whole = (value) => Math.round(value).toLocaleString("en-US");
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((a, b) => a + b, 0);
const mean = (values) => sum(values) / values.length;
const pairs = (items) => items.slice(1).map((item, n) => [items[n], item]);
const positions = (items) => new Map(items.map((item, n) => [item, n]));
const classes = (wanted) => Object.keys(wanted).filter((name) => wanted[name]).join(" ");

const groupOf = (placement, op) => placement.groups[placement.groupOf[op]];
const deviceOf = (placement, op) => report.devices[groupOf(placement, op).device];
const goneOps = new Set(report.gone); // merged or folded away by the plan
const isGone = (placement, op) => placement === report.plan && goneOps.has(op);
const differs = (placement, rival, op) => deviceOf(placement, op) !== deviceOf(rival, op);

function lookUp(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) lookUp(groups, keyOf(item), () => []).push(item);
  return groups;
}

// Converters put the distinctive part of a name last.
function shorten(text, length) {
  const letters = [...text];
  return letters.length <= length ? text : `…${letters.slice(1 - length).join("")}`;
}

function amount(value) {
  if (value >= 1e15) return value.toPrecision(4);
  if (value >= 1000) return whole(value);
  return value >= 10 ? value.toFixed(1) : String(Number(value.toPrecision(3)));
}

const opNumber = (op) => (report.subgraphs.length > 1 ? `${ops.subgraph[op]}:` : "") + ops.index[op];
const opLabel = (op) => `${opNumber(op)} ${phrases[ops.kind[op]]}`;
const subgraphLabel = (number) => `${number}: ${shorten(report.subgraphs[number].name || "unnamed", 32)}`;

function opReason(op) {
  const rewrite = phrases[ops.rewrite[op]];
  return phrases[ops.reason[op]] + (rewrite && `; rewrite: ${rewrite}`);
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function deviceChip(device, text = device.name) {
  const swatch = html("i", { class: "swatch", style: `background: ${device.colour}` });
  return html("span", {}, swatch, text);
}

function pageLink(text, onFollow) {
  const element = html("a", { href: "#graph" }, text);
  element.addEventListener("click", (event) => {
    event.preventDefault();
    onFollow();
  });
  return element;
}

// Links to the subgraphs that an op calls, such as a loop's condition and body.
function callLinks(op, openSubgraph) {
  const links = (report.calls[op] ?? []).map(({ role, subgraph }) =>
    pageLink(`${role} → ${subgraphLabel(subgraph)}`, () => openSubgraph(subgraph)),
  );
  return links.length ? [html("div", { class: "calls" }, ...links)] : [];
}
