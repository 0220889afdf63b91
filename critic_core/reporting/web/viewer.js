/**
 * Shows one report on its images and edits a person's decisions. ComfyUI's review widget and the batch review page
 * share it. It has no imports, because the page inlines it. All geometry is in pixels of the input image.
 *
 * @typedef {[number, number]} Point
 * @typedef {[number, number, number, number]} Box  x0, y0, x1, y1
 * @typedef {{generated: Point[], reference: Point[], view?: number}} CornerPin
 * @typedef {{add_boxes?: Box[], reject_boxes?: Box[], accept_boxes?: Box[], corner_pins?: CornerPin[]}} Decisions
 * @typedef {object} Region
 * @property {Box} box
 * @property {string} verdict
 * @property {string} reason
 * @property {Box | null} reference_box
 * @property {number | null} reference_view
 * @property {{reason: string}[]} attempts
 * @property {string | null} [advice]
 * @typedef {object} Report
 * @property {string} status
 * @property {string} [reason]
 * @property {string} [error]
 * @property {Point} [size]
 * @property {number} [scale]
 * @property {Region[]} [regions]
 * @typedef {object} Review
 * @property {Report} report
 * @property {string} beforeUrl
 * @property {string | null} [afterUrl]
 * @property {string[]} referenceUrls
 * @property {Point[]} [referenceSizes]  Needed only if the files at `referenceUrls` are downscaled.
 * @typedef {object} Entry  A region of the report, or a decision that matches no region.
 * @property {Box} box
 * @property {keyof typeof SYMBOLS} state
 * @property {string} title
 * @property {Region} [region]
 * @property {CornerPin} [pin]
 */

const SYMBOLS = { fixed: "✓", open: "!", rejected: "×", accepted: "✓", added: "+", pinned: "◇" };
const FIXED_VERDICTS = ["fixed", "accepted"];
const BOX_KEYS = /** @type {const} */ (["add_boxes", "reject_boxes", "accept_boxes"]);
const DECISION_STATES = /** @type {const} */ ({
  add_boxes: "added",
  reject_boxes: "rejected",
  accept_boxes: "accepted",
});
/** @type {Record<string, string>} */
const STATUS_SUMMARIES = {
  clean: "Clean: nothing to fix",
  no_match: "The product was not found",
  needs_review: "Needs review",
  error: "Error",
};
// In CSS pixels.
const LABEL_HEIGHT = 20;
const MIN_DRAG_DISTANCE = 5;
const HANDLE_RADIUS = 9;
const ZOOM_STEP = 1.5;

const STYLE = `
  :host { display: block; height: 100%; }
  * { box-sizing: border-box; }
  [hidden] { display: none !important; }
  .viewer { display: flex; flex-direction: column; gap: 6px; height: 100%; padding: 8px; overflow: hidden;
    font: 14px/1.3 system-ui, sans-serif; color: #f1f3f4; background: #202124; border-radius: 6px; outline: none; }
  .summary { margin: 0; font-size: 20px; font-weight: 600; }
  p { margin: 0; overflow-wrap: anywhere; }
  .reason, .details { flex: none; overflow-y: auto; }
  .reason { max-height: 2.6em; }
  .details { height: 3.9em; }
  .hint { color: #bdc1c6; font-size: 13px; }
  .panes { flex: 1; display: grid; grid-template: 100% / 1fr 1fr; gap: 6px; min-height: 0; }
  .close-ups { display: grid; grid-auto-rows: minmax(0, 1fr); gap: 6px; }
  figure { position: relative; margin: 0; min-width: 0; min-height: 0; background: #111; }
  figcaption { position: absolute; top: 0; left: 0; padding: 1px 6px; background: #000c; pointer-events: none; }
  svg { position: absolute; width: 100%; height: 100%; cursor: crosshair; touch-action: none; user-select: none; }
  .close-ups svg, .handle { cursor: grab; }
  .fixed, .accepted { --color: #4ade80; }
  .open { --color: #fbbf24; }
  .rejected { --color: #cbd5e1; }
  .added, .pinned { --color: #67e8f9; }
  .outline, .halo { fill: transparent; vector-effect: non-scaling-stroke; }
  .halo { stroke: #000a; stroke-width: 4; }
  .outline { stroke: var(--color); stroke-width: 2; }
  .selected .halo { stroke-width: 7; }
  .selected .outline { stroke-width: 4; }
  .open .outline { stroke-dasharray: 8 5; }
  .rejected .outline { stroke-dasharray: 2 4; }
  .label, .handle { fill: var(--color); stroke: #000; vector-effect: non-scaling-stroke; }
  text { fill: #000; font-weight: 700; text-anchor: middle; dominant-baseline: central; pointer-events: none; }
  [data-entry] { cursor: pointer; }
  .entries, .toolbar { flex: none; display: flex; gap: 4px; }
  .entries { min-height: 28px; overflow-x: auto; }
  .toolbar { flex-wrap: wrap; }
  button { flex: none; padding: 4px 10px; font: inherit; color: inherit; background: #3c4043; cursor: pointer;
    border: 1px solid var(--color, #5f6368); border-radius: 4px; }
  button:disabled { opacity: 0.4; cursor: default; }
  button[aria-pressed="true"] { color: #000; background: var(--color, #f1f3f4); }
`;

const MARKUP = `
  <div class="viewer" tabindex="0">
    <h2 class="summary" role="status"></h2>
    <p class="reason"></p>
    <div class="panes">
      <figure class="overview"></figure>
      <div class="close-ups">
        <figure class="before"></figure><figure class="after"></figure><figure class="reference"></figure>
      </div>
      <figure class="pin-reference" hidden></figure>
    </div>
    <div class="entries" role="group" aria-label="Regions"></div>
    <p class="details"></p>
    <div class="toolbar">
      <button name="accept" title="Apply this finding or repair (A)">Accept</button>
      <button name="reject" title="Leave these pixels as they were (R)">Reject</button>
      <button name="undo" title="Remove your decision on this region (Delete)">Undo</button>
      <button name="pin" title="Match four corners to the reference (P)">Pin corners</button>
      <button name="view" hidden>Next view</button>
      <button name="zoom-out" aria-label="Zoom out">−</button>
      <button name="zoom-in" aria-label="Zoom in">+</button>
    </div>
    <p class="hint"></p>
  </div>
`;

/**
 * Return a one-line verdict, such as "2 fixed, 1 needs review".
 * @param {Report} report
 */
export function summarizeReport({ status, regions = [] }) {
  if (!regions.length) return STATUS_SUMMARIES[status] ?? status;
  if (status === "defects") return `${regions.length} found`;
  const fixedCount = regions.filter(({ verdict }) => FIXED_VERDICTS.includes(verdict)).length;
  const openCount = regions.length - fixedCount;
  const parts = fixedCount ? [`${fixedCount} fixed`] : [];
  if (openCount) parts.push(`${openCount} ${openCount === 1 ? "needs" : "need"} review`);
  else if (status === "needs_review") parts.push("the image needs review");
  return parts.join(", ");
}

/** @param {Box} box */
function getArea([x0, y0, x1, y1]) {
  return Math.max(x1 - x0, 0) * Math.max(y1 - y0, 0);
}

/** @param {Box} a @param {Box} b */
function getIntersectionArea(a, b) {
  return getArea([Math.max(a[0], b[0]), Math.max(a[1], b[1]), Math.min(a[2], b[2]), Math.min(a[3], b[3])]);
}

/** @param {Box} a @param {Box} b */
function isOverlapping(a, b) {
  return getIntersectionArea(a, b) > 0.5 * Math.min(getArea(a), getArea(b));
}

/** @param {Point[]} points @returns {Box} */
function getBoundingBox(points) {
  const xs = points.map(([x]) => x);
  const ys = points.map(([, y]) => y);
  return [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
}

/** @param {Box} box @returns {Point[]} */
function getCorners([x0, y0, x1, y1]) {
  return [
    [x0, y0],
    [x1, y0],
    [x1, y1],
    [x0, y1],
  ];
}

/** @param {Point} size @returns {Box} */
function getCentralBox([width, height]) {
  return [Math.round(width / 4), Math.round(height / 4), Math.round(width * 0.75), Math.round(height * 0.75)];
}

/**
 * Return the first rectangle of `size` beside `box` that lies inside `bounds` and intersects none of `occupied`.
 * @param {Box} box @param {Point} size @param {Box} bounds @param {Box[]} occupied
 * @returns {Box}
 */
function findLabelBox(box, [width, height], bounds, occupied) {
  /** @param {number} x @param {number} y @returns {Box} */
  const createBox = (x, y) => [x, y, x + width, y + height];
  for (let ring = 0; ring < 40; ring++) {
    const dx = ring * width;
    const dy = ring * height;
    const labelBox = [
      createBox(box[0] - width - dx, box[1]),
      createBox(box[0], box[1] - height - dy),
      createBox(box[2] + dx, box[1]),
      createBox(box[0], box[3] + dy),
      createBox(box[0] + dx, box[1] + dy),
    ].find(
      (candidate) =>
        getIntersectionArea(candidate, bounds) > 0.99 * width * height &&
        occupied.every((other) => getIntersectionArea(candidate, other) < 1e-6),
    );
    if (labelBox) return labelBox;
  }
  return createBox(box[0], box[1]);
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {(Node | string)[]} children */
function createSvgElement(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @param {Point[]} points */
function createOutline(points) {
  return ["halo", "outline"].map((name) => createSvgElement("polygon", { class: name, points: points.join(" ") }));
}

/** A zoomable view of one image, with an SVG overlay in the image's coordinates. */
class ImagePane {
  image = createSvgElement("image", { preserveAspectRatio: "none" });
  overlay = createSvgElement("g");
  svg = createSvgElement("svg", {}, this.image, this.overlay);
  caption = document.createElement("figcaption");
  /** @type {Point} */
  size = [1, 1];
  /** The visible part of the image. @type {Box} */
  bounds = [0, 0, 1, 1];
  // Image pixels per CSS pixel.
  unit = 1;

  /** @param {HTMLElement} figure @param {{zoom: number, offset: Point}} camera  `offset` is a fraction of the focus. */
  constructor(figure, camera = { zoom: 1, offset: [0, 0] }) {
    this.figure = figure;
    this.camera = camera;
    /** @type {Box} */
    this.focus = [0, 0, 1, 1];
    figure.append(this.svg, this.caption);
  }

  /** @param {string} caption @param {string} url @param {Point} size @param {Box} [focus] */
  show(caption, url, size, focus) {
    this.size = size;
    this.focus = focus ?? [0, 0, ...size];
    this.caption.textContent = caption;
    if (this.image.getAttribute("href") !== url) this.image.setAttribute("href", url);
    this.image.setAttribute("width", String(size[0]));
    this.image.setAttribute("height", String(size[1]));
    const [x0, y0, x1, y1] = this.focus;
    const width = this.figure.clientWidth || 1;
    const height = this.figure.clientHeight || 1;
    const { zoom, offset } = this.camera;
    this.unit = (Math.max((x1 - x0) / width, (y1 - y0) / height) * (focus ? 1.3 : 1)) / zoom;
    const left = x0 + (0.5 + offset[0]) * (x1 - x0) - (width * this.unit) / 2;
    const top = y0 + (0.5 + offset[1]) * (y1 - y0) - (height * this.unit) / 2;
    this.bounds = [left, top, left + width * this.unit, top + height * this.unit];
    this.svg.setAttribute("viewBox", `${left} ${top} ${width * this.unit} ${height * this.unit}`);
  }

  /** Return the image pixel under the pointer, clipped to the image. @param {MouseEvent} event @returns {Point} */
  getPoint({ clientX, clientY }) {
    const { left, top, width, height } = this.svg.getBoundingClientRect();
    const [x0, y0, x1, y1] = this.bounds;
    const x = x0 + ((clientX - left) / width) * (x1 - x0);
    const y = y0 + ((clientY - top) / height) * (y1 - y0);
    return [Math.round(Math.min(Math.max(x, 0), this.size[0])), Math.round(Math.min(Math.max(y, 0), this.size[1]))];
  }

  /** Move the view by a distance in image pixels. @param {number} dx @param {number} dy */
  pan(dx, dy) {
    const [x0, y0, x1, y1] = this.focus;
    this.camera.offset = [this.camera.offset[0] + dx / (x1 - x0), this.camera.offset[1] + dy / (y1 - y0)];
  }

  /** Zoom by `factor`, and keep `anchor` at its position on the screen. @param {number} factor @param {Point} [anchor] */
  zoom(factor, anchor) {
    const zoom = Math.min(Math.max(this.camera.zoom * factor, 0.2), 40);
    const shift = 1 - this.camera.zoom / zoom;
    const [x0, y0, x1, y1] = this.bounds;
    if (anchor) this.pan((anchor[0] - (x0 + x1) / 2) * shift, (anchor[1] - (y0 + y1) / 2) * shift);
    this.camera.zoom = zoom;
  }

  resetCamera() {
    Object.assign(this.camera, { zoom: 1, offset: [0, 0] });
  }
}

export class Viewer {
  #root;
  #onChange;
  #overview;
  #pinReference;
  #closeUps;
  #resizeObserver = new ResizeObserver(() => this.#render());
  /** @type {Review | undefined} */
  #review;
  /** @type {Point[]} */
  #referenceSizes = [];
  /** @type {Required<Decisions>} */
  #decisions = { add_boxes: [], reject_boxes: [], accept_boxes: [], corner_pins: [] };
  /** @type {Entry[]} */
  #entries = [];
  #selectedIndex = 0;
  /** The pin being edited. It joins the decisions when a handle is first dragged. @type {CornerPin | undefined} */
  #pin;

  /** @param {HTMLElement} container @param {{onChange?: (decisions: Decisions) => void}} options */
  constructor(container, { onChange } = {}) {
    const host = container.appendChild(document.createElement("div"));
    this.#onChange = onChange;
    this.#root = host.attachShadow({ mode: "open" });
    this.#root.innerHTML = MARKUP;
    const styleSheet = new CSSStyleSheet();
    styleSheet.replaceSync(STYLE);
    this.#root.adoptedStyleSheets = [styleSheet];
    this.#overview = new ImagePane(this.#query(".overview"));
    this.#pinReference = new ImagePane(this.#query(".pin-reference"));
    const before = new ImagePane(this.#query(".before"));
    const after = new ImagePane(this.#query(".after"), before.camera);
    this.#closeUps = { before, after, reference: new ImagePane(this.#query(".reference"), before.camera) };

    for (const pane of [this.#overview, this.#pinReference, ...Object.values(this.#closeUps)]) {
      pane.figure.addEventListener("pointerdown", (event) => this.#startDrag(pane, event));
      pane.figure.addEventListener("wheel", (event) => {
        event.preventDefault();
        event.stopPropagation();
        pane.zoom(ZOOM_STEP ** (-Math.sign(event.deltaY) / 2), pane.getPoint(event));
        this.#render();
      });
    }
    this.#query(".toolbar").addEventListener("click", ({ target }) => {
      if (target instanceof HTMLButtonElement) this.#runAction(target.name);
    });
    this.#query(".viewer").addEventListener("keydown", (event) => {
      if (this.handleKey(event)) event.stopPropagation();
    });
    this.#resizeObserver.observe(this.#query(".panes"));
  }

  /** @param {Review} review @param {Decisions} decisions */
  show(review, decisions = {}) {
    if (review.beforeUrl !== this.#review?.beforeUrl) {
      this.#overview.resetCamera();
      this.#closeUps.before.resetCamera();
    }
    this.#review = review;
    this.#pin = undefined;
    const { add_boxes = [], reject_boxes = [], accept_boxes = [], corner_pins = [] } = structuredClone(decisions);
    this.#decisions = { add_boxes, reject_boxes, accept_boxes, corner_pins };
    this.#entries = this.#listEntries();
    this.#selectedIndex = Math.max(
      this.#entries.findIndex(({ state }) => state === "open"),
      0,
    );
    this.#referenceSizes = review.referenceSizes ?? this.#loadReferenceSizes(review.referenceUrls);
    this.#render();
  }

  /** Run the action of a keyboard shortcut, and return whether `event` was one. @param {KeyboardEvent} event */
  handleKey(event) {
    /** @type {Record<string, string>} */
    const actions = {
      arrowleft: "previous",
      arrowright: "next",
      a: "accept",
      r: "reject",
      delete: "undo",
      backspace: "undo",
      p: "pin",
      "+": "zoom-in",
      "=": "zoom-in",
      "-": "zoom-out",
    };
    const action = actions[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return false;
    event.preventDefault();
    this.#runAction(action);
    return true;
  }

  destroy() {
    this.#resizeObserver.disconnect();
    this.#root.host.remove();
  }

  /** @param {string} selector */
  #query(selector) {
    return /** @type {HTMLElement} */ (this.#root.querySelector(selector));
  }

  /** Return an array that receives each image's size once it has loaded. @param {string[]} urls */
  #loadReferenceSizes(urls) {
    /** @type {Point[]} */
    const sizes = [];
    for (const [view, url] of urls.entries()) {
      const image = new Image();
      image.addEventListener("load", () => {
        sizes[view] = [image.naturalWidth, image.naturalHeight];
        this.#render();
      });
      image.src = url;
    }
    return sizes;
  }

  #listEntries() {
    const { regions = [], scale = 1 } = this.#review?.report ?? {};
    const entries = regions.map((region) => {
      const box = /** @type {Box} */ (region.box.map((edge) => Math.round(edge / scale)));
      const verdict = region.verdict.replaceAll("_", " ");
      /** @type {Entry} */
      const entry = { box, region, state: FIXED_VERDICTS.includes(region.verdict) ? "fixed" : "open", title: verdict };
      for (const key of /** @type {const} */ (["accept_boxes", "reject_boxes"])) {
        if (!this.#decisions[key].some((other) => isOverlapping(box, other))) continue;
        entry.state = DECISION_STATES[key];
        entry.title = `${entry.state} by you`;
      }
      return entry;
    });
    for (const key of BOX_KEYS) {
      const state = DECISION_STATES[key];
      for (const box of this.#decisions[key]) {
        if (entries.some((entry) => entry.region && isOverlapping(entry.box, box))) continue;
        entries.push({ box, state, title: `${state} by you` });
      }
    }
    for (const pin of this.#decisions.corner_pins) {
      entries.push({ box: getBoundingBox(pin.generated), state: "pinned", title: "pinned by you", pin });
    }
    return entries;
  }

  /** @param {Entry} entry */
  #hasDecision({ box, pin }) {
    return Boolean(pin) || BOX_KEYS.some((key) => this.#decisions[key].some((other) => isOverlapping(box, other)));
  }

  /** @param {string} action */
  #runAction(action) {
    const entry = this.#entries[this.#selectedIndex];
    const count = this.#entries.length;
    if (action === "zoom-in" || action === "zoom-out") {
      const panes = this.#pin ? [this.#overview, this.#pinReference] : [this.#closeUps.before];
      for (const pane of panes) pane.zoom(action === "zoom-in" ? ZOOM_STEP : 1 / ZOOM_STEP);
    } else if (action === "pin") {
      this.#pin = this.#pin ? undefined : (entry?.pin ?? this.#createPin(entry));
      this.#pinReference.resetCamera();
    } else if (action === "view" && this.#pin && this.#review) {
      const view = ((this.#pin.view ?? 0) + 1) % this.#review.referenceUrls.length;
      Object.assign(this.#pin, { view, reference: getCorners(getCentralBox(this.#referenceSizes[view] ?? [1, 1])) });
      this.#commitDecisions();
    } else if (entry && (action === "next" || action === "previous")) {
      this.#select((this.#selectedIndex + (action === "next" ? 1 : count - 1)) % count);
    } else if (entry && (action === "undo" || entry.region)) {
      this.#decide(entry, action);
    }
    this.#render();
  }

  /** @param {Entry} entry @param {string} action  "accept", "reject" or "undo" */
  #decide({ box, pin }, action) {
    const decisions = this.#decisions;
    if (pin) {
      decisions.corner_pins = decisions.corner_pins.filter((other) => other !== pin);
      this.#pin = undefined;
    } else {
      // Accepting the rolled-back repair of an added region must keep the region.
      for (const key of BOX_KEYS.filter((key) => key !== "add_boxes" || action === "undo")) {
        decisions[key] = decisions[key].filter((other) => !isOverlapping(box, other));
      }
      if (action !== "undo") decisions[action === "accept" ? "accept_boxes" : "reject_boxes"].push(box);
    }
    this.#commitDecisions();
  }

  /** @param {Entry | undefined} entry @returns {CornerPin} */
  #createPin(entry) {
    const view = entry?.region?.reference_view ?? 0;
    return {
      generated: getCorners(entry?.box ?? getCentralBox(this.#overview.size)),
      reference: getCorners(entry?.region?.reference_box ?? getCentralBox(this.#referenceSizes[view] ?? [1, 1])),
      view,
    };
  }

  #commitDecisions() {
    this.#entries = this.#listEntries();
    this.#selectedIndex = Math.max(Math.min(this.#selectedIndex, this.#entries.length - 1), 0);
    const nonEmpty = Object.entries(this.#decisions).filter(([, values]) => values.length);
    this.#onChange?.(structuredClone(Object.fromEntries(nonEmpty)));
  }

  /** @param {number} index */
  #select(index) {
    this.#selectedIndex = index;
    this.#pin = undefined;
    this.#closeUps.before.resetCamera();
    this.#render();
  }

  /** @param {ImagePane} pane @param {PointerEvent} start */
  #startDrag(pane, start) {
    if (!this.#review || start.button !== 0) return;
    start.stopPropagation();
    const { entry, corner } = /** @type {SVGElement | null} */ (
      /** @type {Element} */ (start.target).closest("[data-entry], [data-corner]")
    )?.dataset ?? { entry: undefined, corner: undefined };
    const pin = this.#pin;
    const isDrawing = pane === this.#overview && !pin && !start.shiftKey;
    const origin = pane.getPoint(start);
    const listeners = new AbortController();
    const options = { signal: listeners.signal };
    let previous = start;
    let hasMoved = false;

    /** @param {PointerEvent} event */
    const updateDrag = (event) => {
      hasMoved ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) >= MIN_DRAG_DISTANCE;
      if (!hasMoved) return;
      const point = pane.getPoint(event);
      if (pin && corner) {
        (pane === this.#overview ? pin.generated : pin.reference)[Number(corner)] = point;
      } else if (!isDrawing) {
        pane.pan((previous.clientX - event.clientX) * pane.unit, (previous.clientY - event.clientY) * pane.unit);
      }
      previous = event;
      this.#render();
      if (!isDrawing) return;
      const outline = createOutline(getCorners(getBoundingBox([origin, point])));
      pane.overlay.append(createSvgElement("g", { class: "added" }, ...outline));
    };
    /** @param {PointerEvent} event */
    const finishDrag = (event) => {
      const box = getBoundingBox([origin, pane.getPoint(event)]);
      if (!hasMoved) {
        if (entry) this.#select(Number(entry));
      } else if (pin && corner) {
        if (!this.#decisions.corner_pins.includes(pin)) this.#decisions.corner_pins.push(pin);
        this.#commitDecisions();
        this.#selectedIndex = this.#entries.findIndex((other) => other.pin === pin);
      } else if (isDrawing && getArea(box)) {
        this.#decisions.add_boxes.push(box);
        this.#commitDecisions();
        this.#select(this.#entries.findIndex((other) => isOverlapping(other.box, box)));
      }
    };
    pane.figure.setPointerCapture(start.pointerId);
    pane.figure.addEventListener("pointermove", updateDrag, options);
    pane.figure.addEventListener("pointerup", finishDrag, options);
    const stopDrag = () => {
      listeners.abort();
      this.#render();
    };
    pane.figure.addEventListener("lostpointercapture", stopDrag, options);
  }

  #render() {
    if (!this.#review) return;
    const { report, beforeUrl, afterUrl, referenceUrls } = this.#review;
    const { size: outputSize = [1, 1], scale = 1 } = report;
    /** @type {Point} */
    const size = [Math.round(outputSize[0] / scale), Math.round(outputSize[1] / scale)];
    const entry = this.#entries[this.#selectedIndex];
    const pin = this.#pin;
    this.#renderControls(report, entry);

    const view = pin?.view ?? entry?.region?.reference_view ?? 0;
    const referenceUrl = referenceUrls[view] ?? "";
    const referenceSize = this.#referenceSizes[view] ?? [1, 1];
    this.#overview.show(afterUrl && !pin ? "Result" : "Generated", (!pin && afterUrl) || beforeUrl, size);
    if (pin) {
      this.#pinReference.show("Reference", referenceUrl, referenceSize);
      this.#renderPin(this.#overview, pin.generated);
      this.#renderPin(this.#pinReference, pin.reference);
      return;
    }
    this.#renderEntries();
    const { before, after, reference } = this.#closeUps;
    before.show("Before", beforeUrl, size, entry?.box);
    after.show("After", afterUrl ?? beforeUrl, size, entry?.box);
    reference.show("Reference", referenceUrl, referenceSize, entry?.region?.reference_box ?? undefined);
  }

  /** @param {Report} report @param {Entry | undefined} entry */
  #renderControls(report, entry) {
    const isPinning = Boolean(this.#pin);
    const region = entry?.region;
    this.#query(".summary").textContent = summarizeReport(report);
    this.#query(".reason").textContent = report.error ?? report.reason ?? "";
    const sentences = [region?.reason, region?.attempts.at(-1)?.reason, region?.advice].filter(Boolean);
    this.#query(".details").textContent = entry
      ? [`Region ${this.#selectedIndex + 1}: ${entry.title}`, ...sentences].join(" · ")
      : "";
    this.#query(".hint").textContent = isPinning
      ? "Drag the four numbered corners onto the same points in both images."
      : "Click a region to select it. Drag to add one. Scroll to zoom, Shift-drag to pan.";
    this.#query(".close-ups").hidden = isPinning;
    this.#query(".after").hidden = !this.#review?.afterUrl;
    this.#query(".pin-reference").hidden = !isPinning;
    this.#query("[name=view]").hidden = !isPinning || this.#review?.referenceUrls.length === 1;
    this.#query("[name=pin]").ariaPressed = String(isPinning);
    this.#query("[name=accept]").toggleAttribute("disabled", !region);
    this.#query("[name=reject]").toggleAttribute("disabled", !region);
    this.#query("[name=undo]").toggleAttribute("disabled", !entry || !this.#hasDecision(entry));
    const buttons = this.#entries.map(({ state, title }, index) =>
      Object.assign(document.createElement("button"), {
        className: state,
        textContent: `${index + 1} ${SYMBOLS[state]} ${title}`,
        ariaPressed: String(index === this.#selectedIndex),
        onclick: () => this.#select(index),
      }),
    );
    // Replacing or disabling the focused button would send later shortcuts to the host page.
    if (this.#root.activeElement?.matches(".entries button, :disabled")) this.#query(".viewer").focus();
    this.#query(".entries").replaceChildren(...buttons);
  }

  #renderEntries() {
    const { overlay, unit, bounds } = this.#overview;
    /** @type {Box[]} */
    const labelBoxes = [];
    const groups = this.#entries.map(({ box, state, pin }, index) => {
      const className = index === this.#selectedIndex ? `${state} selected` : state;
      const outline = createOutline(pin?.generated ?? getCorners(box));
      const group = createSvgElement("g", { class: className, "data-entry": index }, ...outline);
      if (!getIntersectionArea(box, bounds)) return { group, area: 0 };
      const text = `${index + 1} ${SYMBOLS[state]}`;
      const width = (8 * text.length + 8) * unit;
      const height = LABEL_HEIGHT * unit;
      const labelBox = findLabelBox(box, [width, height], bounds, labelBoxes);
      const [x, y] = labelBox;
      labelBoxes.push(labelBox);
      group.prepend(
        createSvgElement("line", { class: "outline", x1: x + width / 2, y1: y + height / 2, x2: box[0], y2: box[1] }),
      );
      group.append(
        createSvgElement("rect", { class: "label", x, y, width, height, rx: state === "open" ? 0 : height / 2 }),
        createSvgElement("text", { x: x + width / 2, y: y + height / 2, "font-size": 14 * unit }, text),
      );
      return { group, area: getArea(box) };
    });
    // Smaller regions are drawn last, so that one inside another can be clicked.
    overlay.replaceChildren(...groups.toSorted((a, b) => b.area - a.area).map(({ group }) => group));
  }

  /** @param {ImagePane} pane @param {Point[]} points */
  #renderPin({ overlay, unit }, points) {
    const handles = points.flatMap(([x, y], index) => [
      createSvgElement("circle", { class: "handle", cx: x, cy: y, r: HANDLE_RADIUS * unit, "data-corner": index }),
      createSvgElement("text", { x, y, "font-size": 13 * unit }, String(index + 1)),
    ]);
    overlay.replaceChildren(createSvgElement("g", { class: "pinned" }, ...createOutline(points), ...handles));
  }
}
