// Draws one placement of one subgraph.

const LINE_HEIGHT = 15;
const LINE_LENGTH = 30;
const READABLE_SCALE = 0.75;
const LISTED_TENSORS = 8;
const OPEN_AT_FIRST = 8; // a subgraph with no more ops than this starts open

const ruler = document.createElement("canvas").getContext("2d");
const pageFont = getComputedStyle(document.body).fontFamily;

function textWidth(text, isTitle) {
  ruler.font = `${isTitle ? "600 12px" : "11px"} ${pageFont}`;
  return ruler.measureText(text).width;
}

// Converters put the distinctive part of a name last.
function shorten(text) {
  const letters = [...text];
  return letters.length <= LINE_LENGTH ? text : `…${letters.slice(1 - LINE_LENGTH).join("")}`;
}

function textLines(lines, hasTitle) {
  return lines.map((line, n) => {
    const y = (n - (lines.length - 1) / 2) * LINE_HEIGHT;
    return svg("text", { y, class: hasTitle && n === 0 ? "title" : "" }, line);
  });
}

function box({ x = 0, y = 0, width, height }, attributes) {
  return svg("rect", { x: x - width / 2, y: y - height / 2, width, height, ...attributes });
}

class Pane {
  constructor(element, onSelect) {
    this.element = element;
    this.onSelect = onSelect;
    this.viewport = new Viewport(element.querySelector(".canvas"));
  }

  show(placement, subgraph) {
    this.placement = placement;
    this.folding = new Folding(placement, subgraph);
    this.selected = null;
    const { start, stop } = this.folding.subgraph;
    if (stop - start <= OPEN_AT_FIRST) this.folding.openAll();
    this.drawHead();
    this.drawFromTop();
  }

  setAllOpen(isOpen) {
    if (isOpen) this.folding.openAll();
    else this.folding.opened.clear();
    this.drawFromTop();
  }

  select(op) {
    const isInSight = this.drawn.has(`op${op}`) && this.viewport.shows(this.drawn.get(`op${op}`));
    this.selected = op;
    this.folding.reveal(op);
    this.draw();
    if (!isInSight) this.viewport.centre(this.drawn.get(`op${op}`));
  }

  drawHead() {
    const { name, total, violations } = this.placement;
    const verdict = violations.length ? [html("small", { class: "caution" }, " · infeasible")] : [];
    const cost = html("small", {}, `${total} ${report.unit}`);
    this.element.querySelector("h3").replaceChildren(`${name} `, cost, ...verdict);
    const counts = report.devices.map(() => 0);
    for (const [group, members] of this.folding.members) {
      counts[this.placement.groups[group].device] += members.length;
    }
    const chips = report.devices.flatMap((device, n) =>
      counts[n] ? [deviceChip(device, `${device.name} ${plural(counts[n], "op")}`)] : [],
    );
    this.element.querySelector(".tally").replaceChildren(...chips);
  }

  drawFromTop() {
    this.draw();
    if (this.viewport.fit(READABLE_SCALE)) return;
    const topmost = [...this.drawn.values()].reduce((a, b) => (b.y < a.y ? b : a));
    if (!this.viewport.shows(topmost)) this.viewport.centre(topmost, 0.08);
  }

  draw() {
    const { nodes, frames, edges } = this.folding.visible();
    for (const node of nodes) this.measureNode(node);
    for (const edge of edges) this.measureEdge(edge);
    layOut({ nodes, frames, edges });
    const headers = frames.map((frame) => this.header(frame));
    const inTabOrder = nodes.flatMap((node, n) =>
      node.parent && node.parent !== nodes[n - 1]?.parent
        ? [headers.find((header) => header.v === node.parent), node]
        : [node],
    );
    const focused = this.viewport.scene.querySelector(":focus")?.dataset.node;
    this.drawn = new Map(inTabOrder.map((node) => [node.v, node]));
    this.viewport.scene.replaceChildren(
      ...frames.map((frame) => box(frame, { class: "frame", rx: 8, style: this.tint(frame) })),
      ...edges.map((edge) => this.drawEdge(edge)),
      ...inTabOrder.map((node) => (node.element = this.drawNode(node))),
    );
    this.drawn.get(focused)?.element.focus({ preventScroll: true });
    const omissions = this.folding.omissions();
    const unrouted = edges.filter((edge) => edge.unrouted).length;
    if (unrouted) omissions.push(`${plural(unrouted, "long edge")} drawn straight.`);
    this.element.querySelector(".limits").textContent = omissions.join(" ");
  }

  tint({ group }) {
    const device = report.devices[this.placement.groups[group]?.device];
    return device ? `--device: ${device.colour}` : "";
  }

  header(frame) {
    const lines = [`▾ ${shorten(this.placement.groups[frame.group].name)}`];
    const y = frame.y - frame.height / 2;
    return { ...frame, lines, y, width: textWidth(lines[0], true) + 16, height: 18 };
  }

  nodeLines({ kind, group, op, text, conversion }) {
    const converts = conversion ? [`convert ${amount(conversion)} inside`] : [];
    if (text) return [text, ...converts];
    const { name, device, cost } = this.placement.groups[group];
    const facts = [report.devices[device].name];
    if (kind === "group") facts.push(plural(this.folding.members.get(group).length, "op"));
    if (cost !== undefined) facts.push(`cost ${amount(kind === "op" ? ops.cost[op] : cost)}`);
    if (kind === "group") return [`▸ ${shorten(name)}`, facts.join(" · "), ...converts];
    return [shorten(opLabel(op)), shorten(ops.name[op]), facts.join(" · ")].filter(Boolean);
  }

  measureNode(node) {
    node.lines = this.nodeLines(node);
    // An open group's header must fit over its frame.
    const least = node.parent ? this.header({ group: node.group }).width - 24 : 0;
    node.width = Math.max(least, ...node.lines.map((line, n) => textWidth(line, n === 0) + 22));
    node.height = node.lines.length * LINE_HEIGHT + 10;
  }

  measureEdge(edge) {
    edge.lines = [];
    if (edge.transfer) edge.lines.push(`transfer ${amount(edge.transfer)}`);
    if (edge.conversion) edge.lines.push(`convert ${amount(edge.conversion)}`);
    edge.width = Math.max(0, ...edge.lines.map((line) => textWidth(line, false)));
    edge.height = edge.lines.length * LINE_HEIGHT;
    edge.labeloffset = 8;
  }

  drawEdge(edge) {
    const { names, types } = report.flows[this.placement.flow];
    const tensors = [...edge.tensors].slice(0, LISTED_TENSORS).map((t) => `${names[t]} ${types[t]}`);
    const unlisted = edge.tensors.size - tensors.length;
    if (unlisted) tensors.push(`and ${whole(unlisted)} more`);
    const isCharged = edge.lines.length > 0;
    const marks = [isCharged && "charged", edge.conversion && "converts", edge.unrouted && "unrouted"];
    const element = svg(
      "g",
      { class: ["edge", ...marks].filter(Boolean).join(" ") },
      svg("title", {}, tensors.join("\n")),
      svg("path", { d: curve(edge.points) }),
      svg("path", { d: arrowhead(edge.points), class: "arrow" }),
    );
    if (isCharged) {
      const transform = `translate(${edge.x} ${edge.y})`;
      element.append(svg("g", { transform }, ...textLines(edge.lines, false)));
    }
    return element;
  }

  drawNode(node) {
    const { v, kind, op, x, y, width, height, lines } = node;
    const element = svg(
      "g",
      {
        class: `node ${kind}${op === this.selected ? " selected" : ""}`,
        "data-node": v,
        transform: `translate(${x} ${y})`,
        style: this.tint(node),
      },
      box({ width, height }, { rx: kind === "port" ? height / 2 : 5 }),
      ...textLines(lines, true),
    );
    if (kind === "port") return element;
    filled(element, { role: "button", tabindex: 0, "aria-label": lines.join(", ") }, []);
    if (kind === "op") element.append(svg("title", {}, ops.name[op]));
    else if (kind !== "more") element.setAttribute("aria-expanded", kind === "header");
    element.addEventListener("click", () => this.activate(node));
    element.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      this.activate(node);
    });
    element.addEventListener("keyup", (event) => {
      if (event.key === "Tab" && !this.viewport.shows(node)) this.viewport.centre(node);
    });
    return element;
  }

  activate(node) {
    if (node.kind === "op") return this.onSelect(node.op);
    if (node.kind === "group") this.folding.open(node.group);
    if (node.kind === "header") this.folding.opened.delete(node.group);
    const target = node.kind === "more" ? node.turn() : node.v;
    this.draw();
    const landed = this.drawn.get(target);
    landed.element.focus({ preventScroll: true });
    if (this.viewport.fit(READABLE_SCALE)) return;
    // A wide frame may be empty below its header, so aim at the first op.
    const first = [...this.drawn.values()].find((each) => each.parent === target);
    this.viewport.centre(first ?? landed, 0.25);
  }
}
