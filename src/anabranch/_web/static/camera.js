// Which part of the graph is in sight, and the dragging and scrolling that change it.

const SMALLEST = 0.2;
const LARGEST = 2.5;
/** Nothing is enlarged beyond this just because there is room. */
const NATURAL = 1.2;
/** A graph that would fit only below `READABLE` is shown in part, at `PARTIAL`. */
const READABLE = 0.66;
const PARTIAL = 0.85;

/** In pixels of the screen. */
const ROOM_ACROSS = 56;
const ROOM_DOWN = 134;
const ROOM_AROUND_AN_ITEM = { x: 20, y: 45 };
const RAISED_FOR_LABELS = 12;
const SHORTEST_DRAG = 5;

const LARGEST_WHEEL_STEP = 30;
const WHEEL_SPEED = 1 / 120;

const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

export class Camera {
  /** Until somebody moves it, it may be moved to keep a growing run in sight. */
  isSteered = false;
  /** Where the graph's origin is on the stage. */
  #x = 0;
  #y = 0;
  #scale = 1;
  #stage;
  #moved;

  /** `moved` is called whenever something else has come into sight. */
  constructor(stage, moved) {
    this.#stage = stage;
    this.#moved = moved;
    this.#followDrags();
    stage.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
  }

  get transform() {
    return `translate(${this.#x} ${this.#y}) scale(${this.#scale})`;
  }

  /** What is in sight and a margin around it, in the graph's own units. */
  sight(margin) {
    const left = -this.#x / this.#scale;
    const top = -this.#y / this.#scale;
    return {
      left: left - margin,
      top: top - margin,
      right: left + this.#stage.clientWidth / this.#scale + margin,
      bottom: top + this.#stage.clientHeight / this.#scale + margin,
    };
  }

  /** Shows all of the box, as far as the smallest scale allows. */
  fit(box) {
    this.#centre(box, clamp(this.#scaleToFit(box), SMALLEST, NATURAL));
  }

  /** Shows all of the box if it can then be read, or else its middle. */
  fitReadably(box) {
    const scale = this.#scaleToFit(box);
    this.#centre(box, scale < READABLE ? PARTIAL : Math.min(NATURAL, scale));
  }

  /** Moves no further than it takes to have the item in sight. */
  bring(item) {
    const { clientWidth, clientHeight } = this.#stage;
    const x = this.#x + item.x * this.#scale;
    const y = this.#y + item.y * this.#scale;
    const across = (item.width / 2 + ROOM_AROUND_AN_ITEM.x) * this.#scale;
    const down = ROOM_AROUND_AN_ITEM.y;
    this.#x += clamp(x, across, clientWidth - across) - x;
    this.#y += clamp(y, down, clientHeight - down) - y;
    this.#moved();
  }

  /** After a new layout, puts an item back where it `was` on the screen. The caller draws. */
  hold(was, now) {
    this.#x += (was.x - now.x) * this.#scale;
    this.#y += (was.y - now.y) * this.#scale;
  }

  /** The point of the stage at `x` and `y` stays where it is. */
  zoom(factor, x = this.#stage.clientWidth / 2, y = this.#stage.clientHeight / 2) {
    const scale = clamp(this.#scale * factor, SMALLEST, LARGEST);
    const growth = scale / this.#scale - 1;
    this.#scale = scale;
    this.#pan((this.#x - x) * growth, (this.#y - y) * growth);
  }

  #scaleToFit({ left, right, top, bottom }) {
    const across = (this.#stage.clientWidth - ROOM_ACROSS) / (right - left);
    const down = (this.#stage.clientHeight - ROOM_DOWN) / (bottom - top + 1);
    return Math.min(across, down);
  }

  /** Of a box that is too tall, the first lane is put in the middle. */
  #centre({ left, right, top, bottom }, scale) {
    const { clientWidth, clientHeight } = this.#stage;
    const isTooTall = (bottom - top) * scale >= clientHeight;
    const middle = isTooTall ? 0 : (top + bottom) / 2;
    this.#scale = scale;
    this.#x = (clientWidth - (left + right) * scale) / 2;
    this.#y = clientHeight / 2 - middle * scale - RAISED_FOR_LABELS;
    this.#moved();
  }

  #pan(x, y) {
    this.#x += x;
    this.#y += y;
    this.isSteered = true;
    this.#moved();
  }

  #followDrags() {
    const stage = this.#stage;
    let last = null;
    stage.addEventListener("pointerdown", ({ clientX: x, clientY: y, button }) => {
      last = button === 0 ? { x, y, isDrag: false } : null;
    });
    stage.addEventListener("pointermove", ({ clientX: x, clientY: y, buttons, pointerId }) => {
      if (!last || !buttons) return;
      const isDrag = last.isDrag || Math.hypot(x - last.x, y - last.y) >= SHORTEST_DRAG;
      if (!isDrag) return;
      stage.setPointerCapture(pointerId); // which also keeps the drag from ending in a click
      this.#pan(x - last.x, y - last.y);
      last = { x, y, isDrag };
    });
    stage.addEventListener("dragstart", (event) => event.preventDefault());
  }

  #wheel(event) {
    event.preventDefault();
    if (!event.ctrlKey && !event.metaKey) return this.#pan(-event.deltaX, -event.deltaY);
    const { left, top } = this.#stage.getBoundingClientRect();
    const step = clamp(event.deltaY, -LARGEST_WHEEL_STEP, LARGEST_WHEEL_STEP);
    this.zoom(Math.exp(-step * WHEEL_SPEED), event.clientX - left, event.clientY - top);
  }
}
