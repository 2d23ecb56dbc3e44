// Pan and zoom, by pointer and by keyboard.

const MARGIN = 18;
const ZOOM_STEP = 1.3;
const DRAG_THRESHOLD = 4;
const PAN_KEYS = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] };

class Viewport {
  constructor(canvas) {
    this.frame = canvas.querySelector("svg");
    this.scene = this.frame.appendChild(svg("g", {}));
    [this.x, this.y, this.scale] = [0, 0, 1];
    const actions = {
      in: () => this.zoom(ZOOM_STEP),
      out: () => this.zoom(1 / ZOOM_STEP),
      fit: () => this.fit(),
    };
    for (const button of canvas.querySelectorAll("button")) {
      button.addEventListener("click", actions[button.dataset.do]);
    }
    const zoomKeys = { "+": actions.in, "=": actions.in, "-": actions.out, 0: actions.fit };
    this.frame.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (event.key in PAN_KEYS) this.pan(...PAN_KEYS[event.key]);
      else if (event.key in zoomKeys) zoomKeys[event.key]();
      else return;
      event.preventDefault();
    });
    this.frame.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    this.frame.addEventListener("pointerdown", (event) => (this.grip = event));
    this.frame.addEventListener("pointermove", (event) => this.drag(event));
    window.addEventListener("pointerup", () => (this.grip = null));
  }

  get size() {
    return this.frame.getBoundingClientRect();
  }

  // The plain wheel is left to the page, so that scrolling past the graph works.
  wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { left, top } = this.size;
    const turn = Math.max(-30, Math.min(30, event.deltaY));
    this.zoom(Math.exp(-turn / 120), event.clientX - left, event.clientY - top);
  }

  drag(event) {
    if (!this.grip || !event.buttons) return;
    const [dx, dy] = [event.clientX - this.grip.clientX, event.clientY - this.grip.clientY];
    if (!this.frame.hasPointerCapture(event.pointerId)) {
      if (Math.hypot(dx, dy) < DRAG_THRESHOLD) return;
      // Capture also keeps the drag from ending in a click on a node.
      this.frame.setPointerCapture(event.pointerId);
    }
    this.grip = event;
    this.pan(dx, dy);
  }

  pan(dx, dy) {
    this.moveTo(this.x + dx, this.y + dy, this.scale);
  }

  zoom(factor, x = this.size.width / 2, y = this.size.height / 2) {
    const scale = Math.max(0.01, Math.min(4, this.scale * factor));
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

  // Brings a point of the scene to the middle, or to the given share of the height.
  centre({ x, y }, down = 0.5) {
    const [{ width, height }, scale] = [this.size, Math.max(this.scale, 1)];
    this.moveTo(width / 2 - x * scale, height * down - y * scale, scale);
  }

  shows({ x, y }) {
    const [left, top] = [this.x + x * this.scale, this.y + y * this.scale];
    return left > 0 && top > 0 && left < this.size.width && top < this.size.height;
  }

  moveTo(x, y, scale) {
    [this.x, this.y, this.scale] = [x, y, scale];
    this.scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }
}
