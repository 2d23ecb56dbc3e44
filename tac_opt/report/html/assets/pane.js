// Draws one placement of one subgraph, and marks the ops that its rival places elsewhere.

const LISTED_TENSORS = 8;
const OPEN_AT_FIRST = 8; // a subgraph with no more ops than this starts open

class Pane {
  constructor(element, onSelect) {
    this.element = element;
    this.onSelect = onSelect;
    this.viewport = new Viewport(element);
    this.listenForFocus();
  }

  listenForFocus() {
    // Left to Tab, the browser would scroll the page to where a node lies outside its graph.
    this.element.addEventListener("keydown", (event) => {
      if (event.key !== "Tab" || event.ctrlKey || event.metaKey) return;
      const stops = [...this.element.querySelectorAll("[tabindex], button")];
      const next = stops[stops.indexOf(event.target) + (event.shiftKey ? -1 : 1)];
      if (!next?.dataset.node) return;
      event.preventDefault();
      this.focus(next.dataset.node);
    });
    // The focus may come by other means too, as from a screen reader.
    let keptFocus = null; // while another window is in front; coming back must move nothing
    this.element.addEventListener("focusout", () => (keptFocus = document.activeElement));
    this.element.addEventListener("focusin", ({ target }) => {
      const node = this.drawn.get(target.dataset.node);
      if (node && target !== keptFocus && target.matches(":focus-visible")) this.viewport.follow(node);
    });
  }

  show(placement, rival, subgraph) {
    [this.placement, this.rival, this.selected] = [placement, rival, null];
    this.folding = new Folding(placement, subgraph);
    const { start, stop } = this.folding.subgraph;
    if (stop - start <= OPEN_AT_FIRST) this.folding.openAll();
    this.drawFromTop();
  }

  compareWith(rival) {
    this.rival = rival;
    this.draw();
  }

  setAllOpen(isOpen) {
    if (isOpen) this.folding.openAll();
    else this.folding.opened.clear();
    this.drawFromTop();
  }

  select(op) {
    this.selected = op;
    this.element.querySelector(".selected")?.classList.remove("selected");
    if (op === null) return;
    this.folding.reveal(op);
    if (!this.drawn.has(`op${op}`)) this.draw();
    this.drawn.get(`op${op}`).element.classList.add("selected");
    this.viewport.reveal(this.drawn.get(`op${op}`));
  }

  focus(id) {
    const node = this.drawn.get(id);
    node.element.focus({ preventScroll: true });
    this.viewport.follow(node);
  }

  drawFromTop() {
    this.draw();
    if (this.viewport.fit(READABLE_SCALE)) return;
    const topmost = [...this.drawn.values()].reduce((a, b) => (b.y < a.y ? b : a));
    this.viewport.centre(topmost, 0);
  }

  draw() {
    const { nodes, frames, edges } = this.folding.visible();
    for (const node of nodes) Object.assign(node, textBox(this.nodeLines(node), true, [22, 10]));
    for (const { header } of frames) Object.assign(header, textBox(this.nodeLines(header), true, [16, 5]));
    const links = layOut({ nodes, frames, edges }, chargeLabel);
    // A shared lane takes the colour of the last link drawn in it.
    links.sort((a, b) => isCharged(a) - isCharged(b));
    const inTabOrder = new Set(nodes.flatMap((node) => (node.frame ? [node.frame.header, node] : node)));
    this.drawn = new Map([...inTabOrder].map((node) => [node.id, node]));
    this.viewport.scene.replaceChildren(
      ...frames.map((frame) => this.drawFrame(frame)),
      ...links.map((link) => this.drawLink(link)),
      ...[...inTabOrder].map((node) => (node.element = this.drawNode(node))),
    );
    this.drawHead();
    this.element.querySelector(".limits").textContent = this.folding.omissions().join(" ");
  }

  drawHead() {
    const { name, total, totals, violations } = this.placement;
    const verdict = violations.length ? [html("small", { class: "caution" }, " · infeasible")] : [];
    const own = totals[report.subgraphs.indexOf(this.folding.subgraph)];
    const cost = html("small", {}, own === undefined ? total : `${own} in this subgraph`);
    this.element.querySelector("h3").replaceChildren(`${name} `, cost, ...verdict);
    const all = range(this.folding.subgraph.start, this.folding.subgraph.stop);
    const byDevice = grouped(all, (op) => deviceOf(this.placement, op));
    const chips = report.devices
      .filter((device) => byDevice.has(device))
      .map((device) => deviceChip(device, `${device.name} ${plural(byDevice.get(device).length, "op")}`));
    const moved = this.countMoved(all);
    if (moved) chips.push(html("span", {}, html("b", { class: "badge" }, "≠"), plural(moved, "op")));
    this.element.querySelector(".tally").replaceChildren(...chips);
  }

  countMoved(members) {
    return members.filter((op) => differs(this.placement, this.rival, op)).length;
  }

  tint({ group }) {
    const device = report.devices[this.placement.groups[group]?.device];
    return device ? `--device: ${device.colour}` : "";
  }

  nodeLines({ kind, group, op, text, members, conversion }) {
    const converts = conversion ? [`convert ${amount(conversion)} inside`] : [];
    if (text) return [text, ...converts];
    const { name, device, cost } = this.placement.groups[group];
    if (kind === "header") return [`▾ ${name}`];
    const facts = [report.devices[device].name];
    if (kind === "group") facts.push(plural(members.length, "op"));
    if (cost !== undefined) facts.push(`cost ${amount(kind === "op" ? ops.cost[op] : cost)}`);
    if (kind === "op" && isGone(this.placement, op)) facts.splice(0, 2, "removed, so it never runs");
    if (kind === "group") return [`▸ ${name}`, facts.join(" · "), ...converts];
    const title = `${opNumber(op)} ${shorten(phrases[ops.kind[op]], LINE_LENGTH)}`;
    const called = (report.calls[op] ?? []).map(({ subgraph }) => subgraph);
    const calls = called.length && shorten(`calls subgraph ${called.join(", ")}`, LINE_LENGTH);
    return [title, shorten(ops.name[op], LINE_LENGTH), facts.join(" · "), calls].filter(Boolean);
  }

  drawFrame(frame) {
    // The top border runs through the middle of the header.
    const inset = frame.header.height / 2;
    const outline = { ...frame, y: frame.y + inset / 2, height: frame.height - inset };
    return rectangle(outline, { class: "frame", "data-frame": frame.id, rx: 8, style: this.tint(frame) });
  }

  drawLink(link) {
    const { names, types } = report.flows[this.placement.flow];
    const tensors = [...new Set(link.edges.flatMap((edge) => [...edge.tensors]))];
    const listed = tensors.slice(0, LISTED_TENSORS).map((t) => `${names[t]} ${types[t]}`);
    if (tensors.length > listed.length) listed.push(`and ${whole(tensors.length - listed.length)} more`);
    const converts = link.edges.some((edge) => edge.conversion);
    return svg(
      "g",
      { class: classes({ edge: true, charged: isCharged(link), converts }) },
      svg("title", {}, listed.join("\n")),
      ...drawLine(link),
      ...(link.label ? [drawTextBox(link.label, 4, {})] : []),
    );
  }

  drawNode(node) {
    const { id, kind, op, members, height, lines } = node;
    const moved = this.countMoved(members);
    const element = drawTextBox(node, kind === "port" ? height / 2 : 5, {
      class: classes({ node: true, [kind]: true, gone: isGone(this.placement, op), differs: moved, selected: op === this.selected }),
      "data-node": id,
      style: this.tint(node),
    });
    if (kind === "port") return element;
    const spoken = [...lines];
    if (moved) {
      const place = kind === "op" ? `on the ${deviceOf(this.rival, op).name}` : `${plural(moved, "op")} elsewhere`;
      spoken.push(`${place} under ${this.rival.name}`);
      element.append(drawBadge(node, kind === "op" ? "≠" : `≠ ${whole(moved)}`));
    }
    filled(element, { role: "button", tabindex: 0, "aria-label": spoken.join(", ") }, []);
    if (kind === "op") element.append(svg("title", {}, ops.name[op]));
    else if (kind !== "more") element.setAttribute("aria-expanded", kind === "header");
    element.addEventListener("click", () => this.activate(node));
    element.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      this.activate(node);
    });
    return element;
  }

  activate(node) {
    if (node.kind === "op") {
      this.onSelect(node.op);
      return this.focus(node.id);
    }
    if (node.kind === "group") this.folding.open(node.group);
    if (node.kind === "header") this.folding.opened.delete(node.group);
    const target = node.kind === "more" ? node.turn() : node.id;
    this.draw();
    if (!this.viewport.fit(READABLE_SCALE)) this.viewport.centre(this.drawn.get(target), 0.15);
    this.focus(target);
  }
}

const isCharged = (link) => link.edges.some((edge) => edge.transfer || edge.conversion);

function chargeLabel(edges) {
  const lines = [["transfer", "transfer"], ["convert", "conversion"]].flatMap(([word, charge]) => {
    const paid = sum(edges.map((edge) => edge[charge]));
    return paid ? `${word} ${amount(paid)}` : [];
  });
  return lines.length ? textBox(lines, false, [6, 2]) : null;
}
