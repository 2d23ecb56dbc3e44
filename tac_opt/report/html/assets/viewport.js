// Which part of a graph is in view.

const MARGIN = 18;
const READABLE_SCALE = 0.8;
const LEAST_HEIGHT = 130; // of a graph's part in the window, for a node to be shown there

class Viewport {
  constructor(pane) {
    this.pane = pane;
    this.frame = pane.querySelector("svg");
    this.scene = this.frame.appendChild(svg("g", {}));
    [this.x, this.y, this.scale] = [0, 0, 1];
    listenForGestures(this);
    let { width } = this.size;
    window.addEventListener("resize", () => {
      this.pan((this.size.width - width) / 2, 0);
      width = this.size.width;
    });
  }

  get size() {
    return this.frame.getBoundingClientRect();
  }

  // The band of the graph that is in the window, and not behind the selected op's details.
  get exposed() {
    const [{ top, height }, details] = [this.size, byId("selection")];
    const floor = Math.min(innerHeight, details.hidden ? Infinity : details.getBoundingClientRect().top);
    const band = { top: Math.max(0, -top), bottom: Math.min(height, floor - top) };
    return band.bottom - band.top >= LEAST_HEIGHT ? band : null;
  }

  get band() {
    return this.exposed ?? { top: 0, bottom: this.size.height };
  }

  pan(dx, dy) {
    this.moveTo(this.x + dx, this.y + dy, this.scale);
  }

  zoom(factor, x = this.size.width / 2, y = this.size.height / 2) {
    const scale = Math.max(Math.min(0.01, this.scale), Math.min(4, this.scale * factor));
    const ratio = scale / this.scale;
    this.moveTo(x - (x - this.x) * ratio, y - (y - this.y) * ratio, scale);
  }

  // Returns whether everything fits at the least scale. If not, the top is shown.
  fit(leastScale = 0) {
    const [box, { width, height }] = [this.scene.getBBox(), this.size];
    const room = Math.min((width - 2 * MARGIN) / box.width, (height - 2 * MARGIN) / box.height);
    const scale = Math.max(leastScale, Math.min(1.1, room));
    const top = Math.max(MARGIN, (height - box.height * scale) / 2);
    this.moveTo(width / 2 - (box.x + box.width / 2) * scale, top - box.y * scale, scale);
    return room >= leastScale;
  }

  // Brings a node to the middle, or the given share of the way down, at a size that can be read.
  centre(node, down = 0.5) {
    const scale = this.isReadable(node) ? this.scale : Math.min(1, this.scaleToHold(node));
    const { top, bottom } = this.band;
    const inset = MARGIN + (node.height * scale) / 2;
    const y = top + inset + (bottom - top - 2 * inset) * down;
    this.moveTo(this.size.width / 2 - node.x * scale, y - node.y * scale, scale);
  }

  // Centres a node at no less than its natural size.
  closeUp(node) {
    this.scale = Math.max(1, this.scale);
    this.centre(node);
  }

  // Pans no further than it takes to show a node that is near, and centres one that is not.
  reveal(node) {
    const [{ width }, { top, bottom }] = [this.size, this.band];
    const shift = (centre, size, low, high) => {
      const reach = (size * this.scale) / 2 + MARGIN;
      return Math.max(0, low + reach - centre) + Math.min(0, high - reach - centre);
    };
    const dx = shift(this.x + node.x * this.scale, node.width, 0, width);
    const dy = shift(this.y + node.y * this.scale, node.height, top, bottom);
    const isNear = Math.abs(dx) < width / 2 && Math.abs(dy) < (bottom - top) / 2;
    if (isNear && this.isReadable(node)) this.pan(dx, dy);
    else this.centre(node);
  }

  // As `reveal`, but first scrolls the page if too little of the graph is in the window.
  follow(node) {
    if (!this.exposed) this.pane.scrollIntoView();
    this.reveal(node);
  }

  isReadable(node) {
    return READABLE_SCALE <= this.scale && this.scale <= this.scaleToHold(node);
  }

  scaleToHold({ width, height }) {
    const { top, bottom } = this.band;
    return Math.min((this.size.width - 2 * MARGIN) / width, (bottom - top - 2 * MARGIN) / height);
  }

  moveTo(x, y, scale) {
    [this.x, this.y, this.scale] = [x, y, scale];
    this.scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }
}
