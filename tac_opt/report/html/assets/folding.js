// Decides what of one subgraph is drawn. Limits keep the layout quick on a model of any size.

const GROUPS_PER_PAGE = 60;
const OPS_PER_PAGE = [200, 100, 50, 25, 12, 6]; // the most that keeps within the next limit
const MAX_OPEN_OPS = 400;

const pageStart = (position, size) => position - (position % size);

class Folding {
  constructor(placement, subgraph) {
    this.placement = placement;
    this.subgraph = report.subgraphs[subgraph];
    const all = range(this.subgraph.start, this.subgraph.stop);
    this.members = grouped(all, (op) => placement.groupOf[op]);
    this.groups = [...this.members.keys()].sort((a, b) => a - b);
    this.firstGroup = 0;
    this.opened = new Map(); // for each open group, the position of an op on its drawn page
  }

  get shownGroups() {
    return this.groups.slice(this.firstGroup, this.firstGroup + GROUPS_PER_PAGE);
  }

  get openSizes() {
    const open = this.shownGroups.filter((group) => this.opened.has(group));
    return open.map((group) => this.members.get(group).length);
  }

  get opsPerPage() {
    const sizes = this.openSizes;
    return OPS_PER_PAGE.find((most) => sum(sizes.map((size) => Math.min(size, most))) <= MAX_OPEN_OPS);
  }

  open(group, position = 0) {
    this.opened.set(group, position);
  }

  openAll() {
    for (const group of this.groups) this.open(group, this.opened.get(group));
  }

  reveal(op) {
    const group = this.placement.groupOf[op];
    this.firstGroup = pageStart(this.groups.indexOf(group), GROUPS_PER_PAGE);
    this.open(group, this.members.get(group).indexOf(op));
  }

  // The nodes, in an order that runs; a frame for each open group; and the merged edges.
  visible() {
    const nodes = [];
    const frames = [];
    const { opsPerPage } = this;
    const addPage = ({ items, first, size, noun, frame, opsOf, addItem, turnTo }) => {
      const addRest = (side, rest, target) => {
        if (!rest.length) return;
        const [id, text] = [`${frame?.id ?? "groups"}-${side}`, plural(rest.length, `${side} ${noun}`)];
        const [members, turn] = [rest.flatMap(opsOf), () => turnTo(target)];
        nodes.push({ id, kind: "more", group: frame?.group, frame, members, text, turn });
      };
      addRest("earlier", items.slice(0, first), first - size);
      items.slice(first, first + size).forEach(addItem);
      addRest("later", items.slice(first + size), first + size);
    };
    const addGroup = (group) => {
      const [id, members] = [`group${group}`, this.members.get(group)];
      if (!this.opened.has(group)) return nodes.push({ id, kind: "group", group, members });
      const frame = { id, group, header: { id, kind: "header", group, members: [] } };
      frames.push(frame);
      addPage({
        items: members,
        first: pageStart(this.opened.get(group), opsPerPage),
        size: opsPerPage,
        noun: "op",
        frame,
        opsOf: (op) => op,
        addItem: (op) => nodes.push({ id: `op${op}`, kind: "op", group, frame, op, members: [op] }),
        turnTo: (first) => {
          this.open(group, first);
          return `op${members[first]}`;
        },
      });
    };
    addPage({
      items: this.groups,
      first: this.firstGroup,
      size: GROUPS_PER_PAGE,
      noun: this.placement.groupNoun,
      opsOf: (group) => this.members.get(group),
      addItem: addGroup,
      turnTo: (first) => {
        this.firstGroup = first;
        return `group${this.groups[first]}`;
      },
    });
    const nodeOf = new Map(nodes.flatMap((node) => node.members.map((op) => [op, node])));
    const port = (id) => ({ id, kind: "port", text: id, members: [] });
    const [inputs, outputs] = [port("inputs"), port("outputs")];
    const edges = this.edges(nodeOf, inputs, outputs);
    if (edges.some((edge) => edge.from === inputs)) nodes.unshift(inputs);
    if (edges.some((edge) => edge.to === outputs)) nodes.push(outputs);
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
      const fresh = () => ({ from, to, tensors: new Set(), transfer: 0, conversion: 0 });
      const edge = lookUp(edges, `${from.id} ${to.id}`, fresh);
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
    const said = [];
    if (!this.groups.length) said.push("This subgraph has no op to place.");
    if (this.groups.length > GROUPS_PER_PAGE) {
      const span = `${whole(this.firstGroup + 1)}–${whole(this.firstGroup + shown.length)}`;
      said.push(`Showing ${span} of ${plural(this.groups.length, noun)}.`);
    }
    if (Math.max(...this.openSizes) > this.opsPerPage) {
      said.push(`An open ${noun} shows ${this.opsPerPage} ops at a time; dashed boxes turn the page.`);
    }
    return said;
  }
}
