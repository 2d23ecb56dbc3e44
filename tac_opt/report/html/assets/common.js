// The report's data, and the helpers that all scripts share. Text only ever enters as text nodes.

const report = JSON.parse(document.getElementById("data").textContent);
const { ops, phrases } = report;
const CALLER = -1;

const byId = (id) => document.getElementById(id);
const range = (start, stop) => Array.from({ length: stop - start }, (_, n) => start + n);
const whole = (value) => Math.round(value).toLocaleString("en-US");
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const deviceOf = (placement, op) => report.devices[placement.groups[placement.groupOf[op]].device];

function amount(value) {
  if (value >= 1e15) return value.toPrecision(4);
  if (value >= 1000) return whole(value);
  return value >= 10 ? value.toFixed(1) : String(Number(value.toPrecision(3)));
}

function opLabel(op) {
  const subgraph = report.subgraphs.length > 1 ? `${ops.subgraph[op]}:` : "";
  return `${subgraph}${ops.index[op]} ${phrases[ops.kind[op]]}`;
}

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
