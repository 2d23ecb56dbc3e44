// Decides what of one subgraph is drawn. Limits keep the layout quick on a model of any size.

const PAGE = 60; // groups of a subgraph, or ops of a group
const MAX_OPEN_OPS = 300;

const pageStart = (position) => position - (position % PAGE);

class Folding {
  constructor(placement, subgraph) {
    this.placement = placement;
    this.subgraph = report.subgraphs[subgraph];
    this.members = new Map();
    for (const op of range(this.subgraph.start, this.subgraph.stop)) {
      const group = placement.groupOf[op];
      if (!this.members.has(group)) this.members.set(group, []);
      this.members.get(group).push(op);
    }
    this.groups = [...this.members.keys()].sort((a, b) => a - b);
    this.firstGroup = 0;
    this.opened = new Map(); // each open group's first drawn op, the oldest group first
  }

  get shownGroups() {
    return this.groups.slice(this.firstGroup, this.firstGroup + PAGE);
  }

  opsDrawnIn(groups) {
    return groups.reduce((sum, group) => sum + Math.min(PAGE, this.members.get(group).length), 0);
  }

  open(group, first = 0) {
    this.opened.delete(group);
    this.opened.set(group, first);
    while (this.opsDrawnIn([...this.opened.keys()]) > MAX_OPEN_OPS) {
      this.opened.delete(this.opened.keys().next().value);
    }
  }

  openAll() {
    for (const group of this.shownGroups.reverse()) this.open(group);
  }

  reveal(op) {
    const group = this.placement.groupOf[op];
    this.firstGroup = pageStart(this.groups.indexOf(group));
    this.open(group, pageStart(this.members.get(group).indexOf(op)));
  }

  // The nodes, in an order that runs; a frame for each open group; and the merged edges.
  visible() {
    const nodes = [];
    const frames = [];
    const nodeOf = new Map();
    const add = (node, members) => {
      nodes.push(node);
      for (const op of members) nodeOf.set(op, node);
    };
    const addPage = ({ items, first, id, noun, group, opsOf, addItem, turnTo }) => {
      const addRest = (side, rest, target) => {
        if (!rest.length) return;
        const text = plural(rest.length, `${side} ${noun}`);
        const turn = () => turnTo(target);
        add({ v: `${id}-${side}`, kind: "more", group, side, text, turn }, rest.flatMap(opsOf));
      };
      addRest("earlier", items.slice(0, first), first - PAGE);
      items.slice(first, first + PAGE).forEach(addItem);
      addRest("later", items.slice(first + PAGE), first + PAGE);
    };
    const addGroup = (group) => {
      const [v, members] = [`group${group}`, this.members.get(group)];
      if (!this.opened.has(group)) return add({ v, kind: "group", group }, members);
      frames.push({ v, kind: "header", group });
      addPage({
        items: members,
        first: this.opened.get(group),
        id: v,
        noun: "op",
        group,
        opsOf: (op) => op,
        addItem: (op) => add({ v: `op${op}`, kind: "op", group, op }, [op]),
        turnTo: (first) => {
          this.open(group, first);
          return `op${members[first]}`;
        },
      });
    };
    addPage({
      items: this.groups,
      first: this.firstGroup,
      id: "groups",
      noun: this.placement.groupNoun,
      opsOf: (group) => this.members.get(group),
      addItem: addGroup,
      turnTo: (first) => {
        this.firstGroup = first;
        return `group${this.groups[first]}`;
      },
    });
    for (const node of nodes) {
      if (this.opened.has(node.group)) node.parent = `group${node.group}`;
    }
    if (!nodes.length) return { nodes, frames, edges: [] };
    const [inputs, outputs] = ["inputs", "outputs"].map((v) => ({ v, kind: "port", text: v }));
    const edges = this.edges(nodeOf, inputs, outputs);
    if (edges.some((edge) => edge.v === inputs.v)) nodes.unshift(inputs);
    if (edges.some((edge) => edge.w === outputs.v)) nodes.push(outputs);
    return { nodes, frames, edges };
  }

  edges(nodeOf, inputs, outputs) {
    const { transfers, conversions } = this.placement;
    const flow = report.flows[this.placement.flow];
    const edges = new Map();
    flow.reader.forEach((reader, read) => {
      const producer = flow.producer[read];
      if (!nodeOf.has(producer) && !nodeOf.has(reader)) return;
      const from = producer === CALLER ? inputs : nodeOf.get(producer);
      const to = reader === CALLER ? outputs : nodeOf.get(reader);
      const converted = conversions[read] ?? 0;
      if (from === to) {
        from.conversion = (from.conversion ?? 0) + converted;
        return;
      }
      const key = `${from.v} ${to.v}`;
      if (!edges.has(key)) {
        edges.set(key, { v: from.v, w: to.v, tensors: new Set(), transfer: 0, conversion: 0 });
      }
      const edge = edges.get(key);
      edge.tensors.add(flow.tensor[read]);
      edge.transfer += transfers[read] ?? 0;
      edge.conversion += converted;
    });
    return [...edges.values()];
  }

  // What the limits leave out, in words.
  omissions() {
    const noun = this.placement.groupNoun;
    const shown = this.shownGroups;
    const open = shown.filter((group) => this.opened.has(group));
    const said = [];
    if (!this.groups.length) said.push("This subgraph has no op to place.");
    if (this.groups.length > PAGE) {
      const span = `${whole(this.firstGroup + 1)}–${whole(this.firstGroup + shown.length)}`;
      said.push(`Showing ${span} of ${plural(this.groups.length, noun)}.`);
    }
    if (open.some((group) => this.members.get(group).length > PAGE)) {
      said.push(`An open ${noun} shows ${PAGE} ops at a time; dashed boxes turn the page.`);
    }
    if (open.length > 1 && this.opsDrawnIn(shown) > MAX_OPEN_OPS) {
      said.push(`At most ${MAX_OPEN_OPS} ops are open at once.`);
    }
    return said;
  }
}
