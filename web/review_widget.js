/**
 * The widget of CriticReview. Its value is JSON: a person's decisions by image id.
 *
 * @import {Decisions, Report} from "../critic_core/reporting/web/viewer.js"
 * @typedef {{filename: string, subfolder: string, type: string}} ServerFile
 * @typedef {object} Item  The result for one image.
 * @property {string} review_id  Identifies the execution of CriticReview that the result depends on.
 * @property {string} image_id
 * @property {Report} report
 * @property {ServerFile} before
 * @property {ServerFile | null} after  Null until a later node has corrected the image.
 * @property {ServerFile[]} references
 */
import { Viewer } from "../../imagecritic/viewer.js";
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const MIN_HEIGHT = 460;
const MIN_WIDTH = 560;
const MAX_STORED_REVIEWS = 100;
// The fraction of the canvas that the initial view of an example workflow fills.
const INITIAL_VIEW_FILL = 0.98;

const MARKUP = `
  <nav style="display: flex; gap: 8px; align-items: center; min-height: 24px; font: 14px system-ui, sans-serif">
    <select aria-label="Image" hidden></select>
    <span>Press Run to see the result here.</span>
  </nav>
  <div style="flex: 1; min-height: 0; visibility: hidden"></div>
`;

/** @param {ServerFile} file */
function getFileUrl(file) {
  return api.apiURL(`/view?${new URLSearchParams(file)}`);
}

/** Results arrive as outputs of later nodes, in any order if they are cached. @type {Map<unknown, Item[]>} */
const itemsByReviewId = new Map();

class ReviewWidget {
  element = document.createElement("div");
  value = "{}";
  /** @type {string | undefined} */
  reviewId;
  /** @type {Item[]} */
  #items = [];
  #select;
  #message;
  #container;
  #viewer;

  constructor() {
    this.element.innerHTML = MARKUP;
    this.element.style.cssText = "display: flex; flex-direction: column; gap: 4px; height: 100%";
    this.element.dataset.captureWheel = "true";
    this.#select = /** @type {HTMLSelectElement} */ (this.element.querySelector("select"));
    this.#message = /** @type {HTMLElement} */ (this.element.querySelector("span"));
    this.#container = /** @type {HTMLElement} */ (this.element.querySelector("div"));
    this.#viewer = new Viewer(this.#container, { onChange: (decisions) => this.#storeDecisions(decisions) });
    this.#select.addEventListener("change", () => this.#showSelectedItem());
  }

  /** @param {string} value */
  setValue(value) {
    this.value = value || "{}";
    this.#showSelectedItem();
  }

  showLatestItems() {
    const items = itemsByReviewId.get(this.reviewId);
    if (!items || JSON.stringify(items) === JSON.stringify(this.#items)) return;
    const selectedIndex = Math.min(Math.max(this.#select.selectedIndex, 0), items.length - 1);
    this.#items = items;
    const labels = items.map(({ report }, index) => `Image ${index + 1} of ${items.length}: ${report.status}`);
    this.#select.replaceChildren(...labels.map((label) => new Option(label)));
    this.#select.selectedIndex = selectedIndex;
    this.#select.hidden = items.length === 1;
    this.#container.style.visibility = "";
    this.#message.textContent = "";
    this.#showSelectedItem();
  }

  #showSelectedItem() {
    const item = this.#items[this.#select.selectedIndex];
    if (!item) return;
    const review = {
      report: item.report,
      beforeUrl: getFileUrl(item.before),
      afterUrl: item.after && getFileUrl(item.after),
      referenceUrls: item.references.map(getFileUrl),
    };
    this.#viewer.show(review, JSON.parse(this.value)[item.image_id]);
  }

  /** @param {Decisions} decisions */
  #storeDecisions(decisions) {
    const imageId = this.#items[this.#select.selectedIndex].image_id;
    // These events mark the workflow as modified and add an undo step.
    app.canvas.emitBeforeChange();
    this.value = JSON.stringify({
      ...JSON.parse(this.value),
      [imageId]: Object.keys(decisions).length ? decisions : undefined,
    });
    app.canvas.emitAfterChange();
    this.#message.textContent = "Press Run to apply your decisions.";
  }
}

/** @type {Map<GraphNode, ReviewWidget>} */
const reviewWidgets = new Map();

/** Store the items of any node's output. A correction replaces the findings. @param {NodeOutput} output */
function storeItems(output) {
  const items = (output?.critic_review ?? []).map((text) => /** @type {Item} */ (JSON.parse(text)));
  for (const [reviewId, group] of Map.groupBy(items, (item) => item.review_id)) {
    if (group[0].after || !itemsByReviewId.has(reviewId)) itemsByReviewId.set(reviewId, group);
  }
  for (const reviewId of [...itemsByReviewId.keys()].slice(0, -MAX_STORED_REVIEWS)) itemsByReviewId.delete(reviewId);
  for (const review of reviewWidgets.values()) review.showLatestItems();
}

/** @param {GraphNode} node @param {string} inputName */
function addReviewWidget(node, inputName) {
  const review = new ReviewWidget();
  const widget = node.addDOMWidget(inputName, "critic_review", review.element, {
    getValue: () => review.value,
    setValue: (value) => review.setValue(value),
    getMinHeight: () => MIN_HEIGHT,
    hideOnZoom: false,
  });
  const { onAdded, onExecuted, onRemoved } = node;
  node.onExecuted = (output) => {
    onExecuted?.call(node, output);
    review.reviewId = output?.critic_review_id?.[0];
    storeItems(output);
  };
  node.onAdded = (graph) => {
    onAdded?.call(node, graph);
    reviewWidgets.set(node, review);
  };
  node.onRemoved = () => {
    onRemoved?.call(node);
    reviewWidgets.delete(node);
  };
  return { widget, minWidth: MIN_WIDTH, minHeight: MIN_HEIGHT };
}

app.registerExtension({
  name: "ImageCritic.Review",
  getCustomWidgets: () => ({ CRITIC_REVIEW: addReviewWidget }),
  setup() {
    api.addEventListener("executed", ({ detail }) => {
      // Newer front ends skip `onExecuted` for an event without `workflow_id` that precedes the response to the prompt.
      for (const [node, review] of detail.workflow_id ? [] : reviewWidgets) {
        if (node.graph !== app.rootGraph || String(node.id) !== detail.node) continue;
        review.reviewId = detail.output?.critic_review_id?.[0] ?? review.reviewId;
      }
      storeItems(detail.output);
    });
  },
  // Undo and a switch of tabs recreate the nodes, and then restore their outputs.
  onNodeOutputsUpdated(outputs) {
    for (const [node, review] of reviewWidgets) {
      const locatorId = node.graph === app.rootGraph ? node.id : `${node.graph?.id}:${node.id}`;
      review.reviewId = outputs[locatorId]?.critic_review_id?.[0] ?? review.reviewId;
    }
    for (const output of Object.values(outputs)) storeItems(output);
  },
  // ComfyUI zooms out until all of a template is visible, which makes the review unreadable.
  afterConfigureGraph() {
    const { extra } = app.rootGraph;
    if (!extra.imagecritic_view) return;
    app.canvas.ds.fitToBounds(extra.imagecritic_view, { zoom: INITIAL_VIEW_FILL });
    delete extra.imagecritic_view;
  },
});
